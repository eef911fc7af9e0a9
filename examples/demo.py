"""Compiles a pretrained ResNet-18 to TensorRT, and compares it with PyTorch."""

import logging

import timm
import torch

import poros_py as poros

NAME = "timm/resnet18.a1_in1k"


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("poros_py").setLevel(logging.DEBUG)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    print(f"Loading {NAME}", flush=True)
    model = timm.create_model(f"hf-hub:{NAME}", pretrained=True).eval()
    images = torch.rand(3, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(images)  # On the CPU, since PyTorch's own GPU convolutions use TF32.

    batches = poros.Input(min=(1, 3, 224, 224), opt=(2, 3, 224, 224), max=(4, 3, 224, 224))
    fast = poros.compile(model.to(device), (batches,))
    print(fast.report)

    actual = fast(images.to(device)).cpu()
    print(f"\nOn {len(images)} random images that the compiler has not seen:")
    print(f"  top classes in PyTorch   {expected.argmax(1).tolist()}")
    print(f"  top classes compiled     {actual.argmax(1).tolist()}")
    print(f"  relative L2 error        {(actual - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    main()
