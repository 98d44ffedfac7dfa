"""`Image`: the shift, the arithmetic and the random numbers, against the formula."""

import itertools
import pickle

import numpy as np
import pytest
import torch

from gpureplay import Field, Frames, Image
from tests.behaviour.frequencies import assert_frequencies
from tests.behaviour.helpers import PROPORTIONAL, assert_same, filled
from tests.behaviour.image_model import assert_same_numbers, converted, expected_images, moved

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
DRQ = Image(shift=4, dtype=SINGLE, scale=1 / 255, offset=-0.5)


def pixels(*shape, dtype=torch.uint8):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=DOUBLE)
    return (values * 256).to(dtype) if dtype is torch.uint8 else (values * 4 - 2).to(dtype)


def assert_follows_the_formula(buffer, image, ids=(1, -1, 0), **options):
    """For a buffer that has not been read, whose one leaf is "x"."""
    plain, batch = buffer.get(ids, **options).to("cpu"), buffer.get(ids, images={"x": image}, **options)
    assert_same_numbers(batch["x"], expected_images(plain["x"], plain.mask, image, reads=1))
    assert_same(buffer.get(ids, **options), plain)  # storage never changes


def test_a_shift_repeats_the_edges(target):
    buffer = filled(target.replay(1), {"x": np.uint8([[[1, 2, 3], [4, 5, 6], [7, 8, 9]]])})
    batch = buffer.get([0] * 3, images={"x": Image(shift=1, dtype=SINGLE, scale=10, offset=0.5)})
    assert (batch["x"] // 10).tolist() == [[[4, 5, 6], [7, 8, 9], [7, 8, 9]], *[[[2, 3, 3], [5, 6, 6], [8, 9, 9]]] * 2]
    assert (batch["x"] % 10 == 0.5).all()


@pytest.mark.parametrize(
    ("shape", "channels_last", "shift"),
    [
        ((2, 2), False, 1),
        ((5, 7), False, 4),
        ((1, 1), False, 0),
        ((9, 5, 4), False, 3),
        ((3, 8, 16), False, 3),
        ((2, 13, 5, 3), False, 1),
        ((5, 7, 3), True, 2),
        ((2, 4, 8, 4), True, 3),
        ((2, 37, 61), False, 4),
        ((3, 5, 7), False, 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [None, BRAIN], ids=["kept", "cast"])
def test_every_geometry(target, shape, channels_last, shift, dtype):
    buffer = filled(target.replay(2), {"x": pixels(2, *shape)})
    assert_follows_the_formula(buffer, Image(shift=shift, dtype=dtype, channels_last=channels_last))


@pytest.mark.parametrize("shape", [(9, 84, 84), (300, 200), (5, 20_000)], ids=str)
def test_planes_of_several_bands_in_batches_for_several_threads(target, shape):
    if target.is_slow:
        pytest.skip("too large for this target")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        ids = [0, 1, 2, 3] * target.scaled(10)
        assert_follows_the_formula(filled(target.replay(3), {"x": pixels(3, *shape)}), DRQ, ids)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [HALF, BRAIN, SINGLE], ids=str)
def test_every_byte_is_right_to_one_rounding(target, dtype):
    affines = [
        (1, 0),
        (1 / 255, 0),
        (1 / 255, -0.5),
        (2 / 255, -1),
        (1 / 255, -1),
        (-1 / 3, 17),
        (1e-7, 0),
        (300, 1e-3),
    ]
    images = {str(n): Image(dtype=dtype, scale=scale, offset=offset) for n, (scale, offset) in enumerate(affines)}
    every_byte = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    batch = filled(target.replay(1), dict.fromkeys(images, every_byte)).get([0], images=images)
    for name, image in images.items():
        assert_same_numbers(batch[name], converted(every_byte, image))


@pytest.mark.parametrize("dtype", [HALF, BRAIN, SINGLE, DOUBLE], ids=str)
def test_floats_of_every_size_round_overflow_and_stay_nan(target, dtype):
    sizes = torch.logspace(-30, 20, 101, base=2, dtype=DOUBLE) * torch.linspace(1, 2, 101)
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25, 65519, 65520, 3.4e38, 0]
    values = torch.cat([sizes, torch.tensor([*ties, torch.inf, torch.nan], dtype=DOUBLE)])
    values = torch.stack([values, -values]).to(dtype)[None]
    images = {str(out): Image(dtype=out) for out in (HALF, BRAIN, SINGLE)} | {"own": Image(scale=1 / 3, offset=0.1)}
    batch = filled(target.replay(1), dict.fromkeys(images, values)).get([0], images=images)
    for name, image in images.items():
        assert_same_numbers(batch[name], converted(values, image))


@pytest.mark.parametrize(
    ("dtype", "field", "out"),
    [
        (SINGLE, Field(), None),
        (DOUBLE, Field(), None),
        (SINGLE, Field(store=HALF), None),
        (DOUBLE, Field(store=SINGLE), None),
        (DOUBLE, Field(store=BRAIN), HALF),
        (SINGLE, Field(quantize=(-2, 2)), None),
        (HALF, Field(quantize=(-1, 1)), SINGLE),
    ],
    ids=["float32", "float64", "half", "single", "brain", "quantized", "quantized-half"],
)
def test_float_leaves_are_decoded_first(target, dtype, field, out):
    buffer = filled(target.replay(2, fields={"x": field}), {"x": pixels(2, 2, 3, 5, dtype=dtype)})
    assert_follows_the_formula(buffer, Image(shift=2, dtype=out, scale=1 if out is None else 0.3))


def test_a_leaf_with_batch_dim_keeps_its_axes(target):
    buffer = filled(target.replay(3, fields={"x": Field(batch_dim=1)}), {"x": pixels(2, 3, 5, 6)})
    plain, batch = buffer.get([2, 7, 0]).to("cpu"), buffer.get([2, 7, 0], images={"x": DRQ})
    assert_same_numbers(batch["x"].movedim(1, 0), expected_images(plain["x"].movedim(1, 0), plain.mask, DRQ, reads=1))


@pytest.mark.parametrize("channels_last", [False, True])
def test_stacks_n_step_rows_and_priorities(target, channels_last):
    """The frames wrap round their ring, and the rest of the batch is as without images."""
    frames = pixels(13, 2, 4, 5, 3)
    steps = {"obs": frames[:-1], "next_obs": frames[1:], "reward": torch.rand(12, 2), "terminated": False}
    options = {"num_envs": 2, "priority": PROPORTIONAL, "frames": Frames(3, stacked=False, spare=0)}
    buffer, twin = (filled(target.replay(10, **options), steps, priorities=steps["reward"]) for _ in range(2))
    image, read = Image(shift=2, dtype=HALF, scale=0.5, channels_last=channels_last), {"n_step": 3, "gamma": 0.5}
    for reads in (1, 2):
        batch, plain = (
            buffer.sample(4, images={"obs": image, "next_obs": image}, **read),
            twin.sample(4, **read).to("cpu"),
        )
        for stream, name in enumerate(["next_obs", "obs"], start=1):
            assert_same_numbers(
                batch.pop(name), expected_images(plain.pop(name), plain.mask, image, reads=reads, stream=stream)
            )
        assert_same(batch, plain)
        for name in ("ids", "weights", "discounts", "steps"):
            assert_same(getattr(batch, name), getattr(plain, name))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
def test_windows_shift_by_step_or_as_one_and_their_padding_stays_zero(target, shared, time_major):
    buffer = filled(target.sequences(5, 3, boundary="pad"), {"x": pixels(5, 4, 4), "terminated": np.arange(5) == 4})
    image = Image(shift=2, dtype=SINGLE, offset=1, shared=shared)
    plain, batch = buffer.get([0, 3]).to("cpu"), buffer.get([0, 3], images={"x": image}, time_major=time_major)
    actual = batch["x"].transpose(0, 1) if time_major else batch["x"]
    assert_same_numbers(actual, expected_images(plain["x"], plain.mask, image, reads=1, stream=2, length=3))
    assert not actual[1, 2].any() and actual[1, 1].all()


PLACES = torch.arange(25, dtype=torch.uint8).view(1, 5, 5)


def shifts_in(leaf):
    """The (dy, dx) of each row of PLACES, as one number from 0 to 24."""
    return leaf[..., 2, 2].flatten().tolist()


def test_shifts_are_uniform_and_independent_of_rows_leaves_and_reads(target):
    if target.is_slow:
        pytest.skip("too many draws for this target")
    buffer = filled(target.replay(1), {"a": PLACES, "b": PLACES})
    first, second = (buffer.get([0] * 6000, images=dict.fromkeys("ab", Image(shift=2))) for _ in range(2))
    own, pairs = shifts_in(first["a"]), list(itertools.product(range(25), repeat=2))
    assert_frequencies(own, range(25))
    for other in (own[1:], shifts_in(first["b"]), shifts_in(second["a"])):
        assert_frequencies(list(zip(own, other, strict=False)), pairs)
    for biased, choices in (([max(shift, 1) for shift in own], range(25)), (list(zip(own, own, strict=True)), pairs)):
        with pytest.raises(AssertionError):
            assert_frequencies(biased, choices)


def test_shared_leaves_move_together_and_an_inner_path_wins(target):
    buffer = filled(target.replay(1), {"obs": {"a": PLACES, "b": PLACES, "c": PLACES}, "next_obs": PLACES})
    together = Image(shift=2, shared=True)
    batch = buffer.sample(8, images={("obs", "c"): Image(shift=2), "obs": together, "next_obs": together})
    assert shifts_in(batch["obs", "a"]) == shifts_in(batch["obs", "b"]) == shifts_in(batch["next_obs"])
    assert shifts_in(batch["obs", "c"]) != shifts_in(batch["obs", "a"]) and len(set(shifts_in(batch["obs", "a"]))) > 1


def test_neither_key_order_nor_fields_changes_a_leafs_shifts(target):
    images = dict.fromkeys("ab", Image(shift=2))
    expected = filled(target.replay(1), {"a": PLACES, "b": PLACES}).sample(4, images=images)["b"]
    assert_same(filled(target.replay(1), {"b": PLACES, "a": PLACES}).sample(4, images=images)["b"], expected)
    assert_same(
        filled(target.replay(1), {"a": PLACES, "b": PLACES}).sample(4, images=images, fields=["b"]), {"b": expected}
    )


def test_only_a_get_that_shifts_uses_up_a_draw(target):
    buffer, twin = (filled(target.replay(9), {"x": pixels(9, 2, 2)}) for _ in range(2))
    buffer.get([0], images={"x": Image(dtype=SINGLE)})
    assert_same(buffer.sample(5).ids, twin.sample(5).ids)
    buffer.get([0], images={"x": Image(shift=1)})
    twin.sample(1)
    assert_same(buffer.sample(5).ids, twin.sample(5).ids)


def test_a_refill_follows_every_change_of_the_image(target):
    buffer, twin = (filled(target.replay(3), {"x": pixels(3, 3, 4, 4, dtype=SINGLE)}) for _ in range(2))
    images = [Image(shift=1), Image(shift=1), Image(shift=3), Image(), Image(scale=2), Image(scale=2, offset=1)]
    out = None
    for image in [*images, Image(shift=1, channels_last=True), Image(shift=1)]:
        out = buffer.sample(2, images={"x": image}, out=out)
        assert_same(out, twin.sample(2, images={"x": image}))
    with pytest.raises(ValueError, match=r"out holds \['x: float32.*give \['x: float16"):
        buffer.sample(2, images={"x": Image(dtype=HALF)}, out=out)


def test_batches_take_images(target):
    buffer, twin = (filled(target.replay(3), {"x": pixels(3, 5, 5), "y": [1, 2, 3]}) for _ in range(2))
    # First, since Triton's interpreter cannot run on two threads at once.
    expected = [twin.sample((2, 2), images={"x": DRQ}, fields=["x"]) for _ in range(2)]
    with buffer.batches((2, 2), prefetch=1, images={"x": DRQ}, fields=iter(["x"])) as batches:
        for each in expected:
            assert_same(next(batches), each)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        ({"nothing": Image()}, ValueError, "images names field 'nothing'"),
        ({("x", "y"): Image()}, ValueError, r"images names field \('x', 'y'\)"),
        ({"line": Image()}, ValueError, "'line' has too few axes"),
        ({"x": Image(channels_last=True)}, ValueError, r"too few axes .* \[..., H, W, C\]"),
        ({"layers": Image()}, ValueError, "too few axes .* after batch_dim=1"),
        ({"x": Image(scale=2)}, ValueError, "scale and offset need a dtype"),
        ({"x": Image(offset=1)}, ValueError, "scale and offset need a dtype"),
        ({"ints": Image(dtype=SINGLE)}, TypeError, "'ints' is torch.int64"),
        ({"reward": Image()}, ValueError, "is the reward"),
        ({"none": Image(shift=1)}, ValueError, "no pixels"),
        ({"obs": Image(shift=1)}, ValueError, "stacks its frames along"),
        ({"x": Image(shift=4)}, ValueError, "4 x 4 pixels. Write a shift below 4$"),
        ({"wide": Image(shift=2)}, ValueError, "2 x 9 pixels"),
        ({"rgb": Image(shift=1)}, ValueError, r"shape \(6, 6, 3\).*channels_last=True"),
        ({"rgb": Image(shift=3, channels_last=False)}, ValueError, "6 x 3 pixels.*or channels_last=True"),
        ({"rgb": Image(shift=6, channels_last=True)}, ValueError, "6 x 6 pixels"),
        ({"x": Image(shift=1, shared=True), "y": Image(shift=2, shared=True)}, ValueError, "need one shift"),
        ({"x": {"shift": 1}}, TypeError, r"images\['x'\] must be Image"),
        ({3.5: Image()}, TypeError, "a key of images"),
        (Image(), TypeError, "images must map"),
    ],
)
def test_bad_images_are_refused_and_change_nothing(target, images, error, message):
    step = dict.fromkeys(["x", "y", "obs", "next_obs", "layers"], pixels(4, 4)) | {
        "line": pixels(4),
        "none": pixels(0, 3),
        "wide": pixels(2, 9),
        "rgb": pixels(6, 6, 3),
    }
    step |= {"ints": torch.zeros(2, 2).long(), "reward": torch.zeros(2, 2)}
    buffer, twin = (target.replay(4, frames=Frames(2), fields={"layers": Field(batch_dim=1)}) for _ in range(2))
    for each in (buffer, twin):
        each.add(step)
    for read in (lambda: buffer.sample(2, images=images), lambda: buffer.batches(2, images=images)):
        with pytest.raises(error, match=message):
            read()
    assert buffer.state_dict()["description"] == twin.state_dict()["description"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"shift": -1}, ValueError),
        ({"shift": 1.5}, TypeError),
        ({"shift": 2**40}, ValueError),
        ({"dtype": torch.uint8}, ValueError),
        ({"dtype": "float32"}, TypeError),
        ({"scale": float("nan")}, ValueError),
        ({"offset": "1"}, TypeError),
        ({"shared": "yes"}, ValueError),
        ({"shared": None}, ValueError),
    ],
    ids=str,
)
def test_an_image_checks_itself(options, error):
    with pytest.raises(error, match=f"Image.{next(iter(options))}"):
        Image(**options)


def test_a_last_axis_that_may_be_channels_must_be_declared_for_a_shift(target):
    red = np.broadcast_to(np.uint8([255, 0, 0]), (1, 2, 8, 8, 3))
    buffer = filled(target.replay(1), {"x": red})
    for image in (Image(), Image(shift=2, channels_last=True)):
        assert (buffer.sample(16, images={"x": image})["x"].cpu().numpy() == red).all()
    buffer.sample(16, images={"x": pickle.loads(pickle.dumps(Image(shift=2, channels_last=False)))})
    with pytest.raises(ValueError, match="channels_last=True"):
        buffer.sample(16, images={"x": pickle.loads(pickle.dumps(Image(shift=2)))})


def test_the_models_shift_is_padding_and_a_crop():
    row = pixels(2, 5, 7, dtype=SINGLE)
    padded = torch.nn.functional.pad(row, [3] * 4, "replicate")
    assert torch.equal(moved(row, -2, 3), padded[:, 1:6, 6:13])
