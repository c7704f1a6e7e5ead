from tritongemm import kernels
from tritongemm.problem import Config, Problem, ceil_div

SHORT_LIST = 8
def seconds(problem: Problem, config: Config) -> float:
    p = kernels.inner_problem(problem, config); c = config
    size = p.a.dtype.itemsize
    rate = {2: 700e12, 4: 350e12 if p.precision == "tf32" else 45e12, 8: 55e12}[size] / 132
    bk = c.block_k * c.unroll
    slow = 1 if p.a.regular and p.b.regular else 4
    step = max(2 * c.block_m * c.block_n * bk / rate, (c.block_m + c.block_n) * bk * size / 90e9) * slow * (1.2 if c.kernel == "general" else 1)
    t = ceil_div(c.tiles(problem), p.device.sms) * (c.steps(problem) * step + c.block_m * c.block_n * 3e-11)
    t = max(t, (p.a.nbytes + p.b.nbytes + p.out.nbytes) / 2.9e12) + 0.1 * t + 2e-6
    if c.splits > 1: t += 1.5e-6 + p.out.nbytes / 3e12
    if c.repack: t += sum(2e-6 + 2 * x.nbytes / 2.5e12 for x in (problem.a, problem.b) if not x.regular or p.rounded)
    return t

def ranked(problem: Problem) -> list[Config]:
    return sorted(kernels.candidates(problem), key=lambda c: seconds(problem, c))

def short_list(problem: Problem) -> list[Config]:
    return ranked(problem)[:SHORT_LIST]
