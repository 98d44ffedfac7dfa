"""Makes a buffer on the CPU report its faults as one on a GPU does: later."""

from gpureplay_kernels.layout import FAULTS, NOTHING_TO_DRAW


def defer_faults(buffer):
    """The buffer must have been written. GPU kernels need no more than to be told; the CPU's are wrapped."""
    ring = buffer._ring
    ring.defers_faults = True
    if buffer.backend != "cpu":
        return buffer

    class DeferredRing(type(ring)):
        def write(self, *arguments):
            super().write(*arguments)
            return 0

        def set_priorities(self, *arguments):
            super().set_priorities(*arguments)
            return 0

        def prepare(self, read):
            prepared = super().prepare(read)
            run = prepared.run

            def run_as_a_gpu_does(output, *arguments):
                earlier = self.header[FAULTS].clone()
                self.header[FAULTS] = 0
                faults = run(output, *arguments)
                self.header[FAULTS] |= earlier
                if faults & NOTHING_TO_DRAW:
                    for tensor in output.tensors:
                        tensor.zero_()
                    output.block[:] = 0
                    output.attribute("ids").fill_(-1)
                return 0

            prepared.run = run_as_a_gpu_does
            return prepared

    ring.__class__ = DeferredRing
    buffer._prepared.clear()
    return buffer
