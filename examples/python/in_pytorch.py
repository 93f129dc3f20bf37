"""Runs a PyTorch module through opfuse, on the GPU if there is one."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
model = model.to(device).eval()

# Freezing makes the weights constants, which is faster. Leave it out if they will change.
compiled = torch.compile(model, backend="opfuse", options={"freezing": True})

with torch.no_grad():
    x = torch.randn(8, 64, device=device)
    print("largest difference:", (compiled(x) - model(x)).abs().max().item())
