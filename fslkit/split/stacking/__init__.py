"""A round's clients, computed as one stack by `torch.vmap`."""
