"""The Numba back end.

By default it is at least twice as close to float32 as bfloat16 is, and spends the rest of that budget on speed:

- A decode step is bound by the bytes that it reads, so three weights are packed into 32 bits (`_to_int11` in
  rounding.py). Two of the three need no unpacking. Each output has a scale for every 192 inputs.
- Activations are int16s, with a step size for each row and 192 inputs. So an outlier harms only its own group, and no
  row depends on the batch.
- Keys and values are int16s with a scale for each token and head. That halves their memory, and lets attention multiply
  integers too.
- The output head is stored in two parts of 8 bits, of which most steps read little more than one (screening.py).

With `--quantize`, activations have 8 bits. They and the weights are first rotated by a Hadamard transform, which
spreads outlier channels, as in QuaRot (arXiv 2404.00456).

Attention is split by KV head and by stretches of the context, so that a lone sequence keeps many threads busy. Of the
last layer, a prompt's inner tokens get only keys and values, as nothing reads their results.
"""
