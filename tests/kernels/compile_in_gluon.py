"""Compiles every operator of formulas in Gluon. On a real tile that would take many minutes."""

from tests.calls import described, meta
from tests.formulas.functions import everything
from tests.kernels.compile_for import written
from tritongemm.compat import compiler, gluon
from tritongemm.compat.gluon import language as gl
from tritongemm.kernels.device import epilogue, pointers
from tritongemm.kernels.specialised.ending import NARROWEST
from tritongemm.runtime.compiling import binaries
from tritongemm.spec.program import Launch


@gluon.jit
def one_small_piece(ending):
    inputs = ()
    for index in gl.static_range(len(ending.inputs)):
        values = pointers.load_broadcast(ending.inputs[index], 0, gl.program_id(0), 0, 64, 8)
        inputs += (gl.set_auto_layout(values, NARROWEST),)
    product = gl.zeros((64, 8), gl.float32, NARROWEST) + inputs[0]
    products = ending.formula.early((product,), inputs, ending.numbers, ())
    (values,) = ending.formula.late(products, inputs, ending.numbers, ())
    pointers.store(ending.outputs[0], 0, gl.program_id(0), 0, values, wanted=True)


if __name__ == "__main__":
    x, ids = meta(64, 64), meta(64, 1).long()
    problem = described(90, written(everything, x, x.T, x[0], ids, 2.0))
    launch = Launch(one_small_piece, {"ending": epilogue.argument(problem)}, blocks=1, warps=4)
    print(compiler.compile(binaries.specialise(launch, 90)).name)
