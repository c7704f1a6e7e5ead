"""`torch.compile(backend="tritongemm")`: Inductor, with the work around each product fused into it.

`losses.py` rewrites Dynamo's graph, before autograd has taken the loss apart. All the rest runs on
Inductor's forward and backward graphs, one product at a time.
"""
