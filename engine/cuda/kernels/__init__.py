"""What runs on the GPU. A kernel is a plain function of pointers and numbers, and trusts its caller's shapes.

Kernels stride over their work, so any number of thread blocks gives the same bits. Integers are 64 bits wide.
"""
