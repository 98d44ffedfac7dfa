"""A write's own kernels narrow and quantize tensors. They store the CPU's bits, and find the values that it refuses."""

import pytest
import torch

from gpureplay import BufferFault, Field, Frames, ReplayBuffer
from tests.behaviour.helpers import assert_same, everything
from tests.gpu.helpers import launches

NAN, INF = torch.nan, torch.inf
UNIT = Field(quantize=(0, 1))
# By name: the dtype, the options, and values of which some do not fit.
KINDS = {
    "half": (torch.float32, Field(store=torch.float16), [65519.996, 65520, -1e6, -INF, NAN]),
    "brain": (torch.float32, Field(store=torch.bfloat16), [3.39e38, -3.4e38, INF, NAN]),
    "single": (torch.float64, Field(store=torch.float32), [3.4028235e38, 3.4028236e38, -1e300, INF, NAN]),
    "half of double": (torch.float64, Field(store=torch.float16), [65519.9, 65519.9999999, 1e300, -INF]),
    "int8": (torch.int64, Field(store=torch.int8), [-128, -129, 127, 128, 2**32, 2**63 - 1]),
    "int32": (torch.int64, Field(store=torch.int32), [-(2**31), -(2**31) - 1, 2**31 - 1, 2**31]),
    "uint8": (torch.int16, Field(store=torch.uint8), [-1, 255, 256, -(2**15)]),
    "uint16": (torch.int32, Field(store=torch.uint16), [-1, 65535, 65536]),
    "levels": (torch.float32, Field(quantize=(-0.1, 0.7)), [NAN, INF, -0.9, -0.90001, 1.4999, 1.5001]),
    "levels of double": (torch.float64, Field(quantize=(0, 255)), [NAN, -255, -255.0000001, 510, 510.0000001]),
    "levels of half": (torch.float16, Field(quantize=(1, 2)), [NAN, 0, 3, 3.002]),
    "levels of brain": (torch.bfloat16, UNIT, [NAN, -1, -INF]),
}


def on_gpu(step):
    return {name: value.cuda() for name, value in step.items()}


def blamed(buffer):
    """The fields that have had a misfit since the last call."""
    try:
        buffer.check()
    except BufferFault as fault:
        return {part.split("' got")[0] for part in str(fault).split("(field '", 1)[1].split("; field '")}
    return set()


def refuses(buffer, steps, **options):
    try:
        buffer.extend(steps, **options)
    except ValueError:
        return True
    return False


def fitting(name, rows, width):
    """Floats have ties of rounding, subnormals and outliers among them."""
    dtype, field, _ = KINDS[name]
    generator = torch.Generator().manual_seed(0)
    if not dtype.is_floating_point:
        limits = torch.iinfo(field.store)
        return torch.randint(limits.min, limits.max + 1, (rows, width), generator=generator).to(dtype)
    if field.quantize:
        low, high = field.quantize
        halves = torch.randint(-40, 550, (rows, width), generator=generator).double()
        return (low + halves * (high - low) / 510).to(dtype)
    fractions = torch.randint(-4096, 4096, (rows, width), generator=generator).double() * (1 + 2**-40)
    lowest = -36 if field.store is torch.float16 else -150
    return (fractions * 2.0 ** torch.randint(lowest, 4, (rows, width), generator=generator).double()).to(dtype)


def test_each_kind_has_the_bits_and_the_misfits_of_the_cpu(target):
    fields = {name: field for name, (_, field, _) in KINDS.items()}
    buffer, host = target.replay(64, fields=fields), ReplayBuffer(64, fields=fields, device="cpu")
    steps = {name: fitting(name, 40, 24 + at % 3) for at, name in enumerate(KINDS)}
    host.extend(steps)
    buffer.extend(on_gpu(steps))
    assert_same(everything(buffer), dict(everything(host)))
    assert blamed(buffer) == set()
    good = {name: rows[:1] for name, rows in steps.items()}
    for at in range(6):
        odd = {name: torch.full_like(good[name], values[at % len(values)]) for name, (*_, values) in KINDS.items()}
        refused = {name for name in KINDS if refuses(host, good | {name: odd[name]})}
        buffer.extend(on_gpu(odd))
        assert blamed(buffer) == refused != set()
        buffer.extend(on_gpu(good))
        assert blamed(buffer) == set()


def test_store_and_quantize_launch_nothing_more(target):
    fields = {"obs": UNIT, "next_obs": UNIT, "half": Field(store=torch.float16), "one": UNIT}
    buffer, plain = target.replay(64, num_envs=2, fields=fields), target.replay(64, num_envs=2)
    steps = {name: torch.rand(3, 2, *[40] * (name != "one"), device="cuda") for name in fields}
    step = {name: rows[0] for name, rows in steps.items()}
    assert launches(lambda: buffer.add(step)) == launches(lambda: plain.add(step))
    assert "torch" not in launches(lambda: buffer.extend(steps))


def test_sources_may_come_in_any_form_from_call_to_call(target):
    fields = {"x": UNIT, "state": Field(store=torch.float16, batch_dim=1)}
    buffer, host = (ReplayBuffer(32, num_envs=3, fields=fields, **place) for place in (target.place, {"device": "cpu"}))
    forms = [
        lambda x: x.cuda(),
        lambda x: x.numpy(),
        lambda x: x.double().cuda(),
        lambda x: x.cuda().mT.contiguous().mT,
        lambda x: torch.cat([x.new_zeros(1), x.flatten()]).cuda()[1:].view(x.shape),
        lambda x: x.cuda().requires_grad_(),
    ]
    for form in forms:
        step = {"x": torch.rand(3, 16), "state": torch.randn(2, 3, 8)}
        host.add(step)
        buffer.add({name: form(value) for name, value in step.items()})
    assert_same(everything(buffer), dict(everything(host)))


def with_far(shape, far, zeros):
    """One row, whose first values are far and whose last are zeros."""
    row = torch.full(shape, 0.5).flatten()
    row[:far], row[len(row) - zeros :] = 9, 0
    return row.view(shape)


def test_a_row_is_judged_whole_however_programs_share_it(target):
    shapes = {"short": (6,), "odd": (51,), "long": (3000,), "layers": (2, 5)}
    fields = {name: Field(quantize=(0, 1), batch_dim=int(name == "layers")) for name in shapes}
    buffer = target.replay(6, num_envs=3, fields=fields)

    def add(far_of, zeros_of=lambda size: 0, mask=(True, True, True)):
        step = {}
        for name, shape in shapes.items():
            size = torch.Size(shape).numel()
            rows = [with_far(shape, 0, 0), with_far(shape, far_of(size), zeros_of(size)), with_far(shape, size // 2, 0)]
            step[name] = torch.stack(rows, fields[name].batch_dim)
        buffer.add(on_gpu(step), mask=target.tensor(mask))
        return blamed(buffer)

    assert add(lambda size: size // 2) == set()
    assert add(lambda size: size // 2 + 1) == {*shapes}
    assert add(lambda size: size, mask=(True, False, True)) == set()
    assert add(lambda size: 1, lambda size: size - 1) == set()
    assert add(lambda size: 2, lambda size: size - 3) == {*shapes}
    assert add(lambda size: 2, lambda size: size - 4) == set()


@pytest.mark.parametrize("capacity", [2000, 20], ids=["one write", "several"])
def test_one_number_is_judged_across_all_the_rows_of_a_call(target, capacity):
    buffer, host = (ReplayBuffer(capacity, fields={"x": UNIT}, **place) for place in (target.place, {"device": "cpu"}))
    refusals = []
    for far, zeros, kept in [
        (550, 0, 1100),
        (551, 0, 1100),
        (31, 1069, 1100),
        (32, 1005, 1100),
        (99, 0, 31),
        (99, 0, 32),
    ]:
        steps, mask = {"x": with_far((1100,), far, zeros)}, torch.arange(1100) < kept
        refusals.append(refuses(host, steps, mask=mask))
        buffer.extend(on_gpu(steps), mask=mask.cuda())
        assert bool(blamed(buffer)) == refusals[-1]
    assert refusals == [False, True, False, False, False, True]


COMPARING = {
    "stacks": {"frames": Frames(3, spare=1.0)},
    "single frames": {"frames": Frames(3, stacked=False, padding="zero", spare=1.0)},
    "a horizon": {"horizon": 2, "short": "ended"},
}


@pytest.mark.parametrize("kind", COMPARING)
def test_observations_are_compared_as_they_are_stored(target, kind):
    options = {"num_envs": 2, "fields": {"obs": UNIT, "next_obs": UNIT}, **COMPARING[kind]}
    buffer, host = target.replay(32, **options), ReplayBuffer(32, device="cpu", **options)
    frames = torch.randint(256, (12, 2, 40), generator=torch.Generator().manual_seed(0)) / 255
    obs = frames if kind == "single frames" else frames.unfold(0, 3, 1).mT.contiguous()
    # Only the stored levels are equal, and only at step 5 does the second env jump.
    steps = {"obs": obs[:9].clone(), "next_obs": obs[1:10] + 1e-4, "terminated": torch.zeros(9, 2, dtype=torch.bool)}
    steps["obs"][5, 1, 0] = 1 - steps["obs"][5, 1, 0]
    for start, stop in [(0, 3), (3, 4), (4, 8)]:
        part = {name: rows[start:stop] for name, rows in steps.items()}
        host.extend(part)
        buffer.extend(on_gpu(part) | ({"obs": part["obs"].numpy()} if start == 3 else {}))
    assert_same(everything(buffer), dict(everything(host)))
    for got, expected in zip(buffer.episode_bounds(host.ids()), host.episode_bounds(host.ids()), strict=True):
        assert_same(got, expected)
    assert blamed(buffer) == set()

    # A NaN is found also in a frame that is stored already, as level 0.
    last = on_gpu({name: rows[8] for name, rows in steps.items()})
    assert "torch" not in launches(lambda: buffer.add(last))
    last["obs"] = last["next_obs"].clone()
    last["next_obs"][..., 0] = 0
    buffer.add(last)
    last["obs"] = last["next_obs"].clone()
    last["obs"][1, ..., 0] = NAN
    buffer.add(last, mask=target.tensor([True, False]))
    assert blamed(buffer) == set()
    buffer.add(last)
    assert blamed(buffer) == {"obs"}
