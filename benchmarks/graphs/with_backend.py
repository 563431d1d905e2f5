import torch


def absence():
    try:
        torch.compile(torch.nn.Identity(), backend="demitasse")
    except (ImportError, torch._dynamo.exc.InvalidBackend) as error:
        return f"it is not installed ({type(error).__name__})"
    return None


def wrap(model, varies):
    torch.compiler.reset()
    return torch.compile(model, backend="demitasse", dynamic=varies)
