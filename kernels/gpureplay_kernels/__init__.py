"""The kernel contract and its backends. Private to gpureplay: nothing here is a stable interface."""
