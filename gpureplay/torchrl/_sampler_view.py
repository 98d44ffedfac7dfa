"""What `buffer.sampler` gives."""

from typing import Any

from ._arguments import unsupported


class SamplerView:
    """The settings of TorchRL's sampler, and the buffer's own state in place of the sampler's, which is never used."""

    def __init__(self, sampler: Any, form: Any) -> None:
        vars(self).update(_sampler=sampler, _form=form)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchRL's schedulers and trainers check it."""
        return type(self._sampler)

    @property
    def ran_out(self) -> bool:
        return bool(self._form.ran_out)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        self._form.update_priority(index, priority)

    def __getattr__(self, name: str) -> Any:
        is_state = name.startswith("_") or name == "default_priority"
        if is_state or callable(value := getattr(self._sampler, name)):
            raise AttributeError(unsupported(f"sampler.{name}", "only its settings and update_priority are there"))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("beta", "num_slices", "slice_len", "drop_last", "shuffle") and value != getattr(self, name):
            raise ValueError(unsupported(f"a change of {name}", "it is fixed when the buffer is made"))
        setattr(self._sampler, name, value)

    def __repr__(self) -> str:
        return repr(self._sampler)
