import demitasse.torch

demitasse.torch.install()
