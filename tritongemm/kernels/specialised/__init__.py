"""A block whose warps have different jobs, so that the tensor cores never wait: sm_90, in Gluon.

One warp loads. Two warpgroups multiply, and meet at no barrier, so one of them can keep the tensor
cores busy while the other does anything else.
"""
