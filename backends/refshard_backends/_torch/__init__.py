"""The PyTorch DTensor adapter. `backend` is the class; `placement` and `ops` add steps."""
