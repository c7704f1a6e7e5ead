"""The `compiled` suite, which runs whole models under our backend and under Inductor.

Only `comparing` imports tritongemm when it is loaded. Inductor's process loads the other modules,
and must be the program without us.
"""
