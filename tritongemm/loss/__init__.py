"""The work of `linear_cross_entropy`: an output head and its loss, a chunk of tokens at a time.

| Module | Job |
|---|---|
| `distributed` | DTensors, as local tensors. |
| `autograd` | The operators and their derivative. |
| `chunks` | The loop over chunks, and their size. |
| `steps` | What is done to one chunk: each step's kernel, and the same in torch. |
| `exponentials` | The step that takes the softmax in the product's epilogue. |
| `head` | The arguments, and the plain formula. |
| `checks` | The checks of the arguments, which `linear_log_probs` shares. |
"""
