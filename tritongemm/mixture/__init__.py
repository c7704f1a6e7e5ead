"""A whole layer of experts, as `moe` and the models run it.

`layer.py` describes and checks a call, and `routing.py` sends it to `fused.py`, which has the few
launches and their derivative, or to `unfused.py`. `steps.py` has the launches that are no products.
"""
