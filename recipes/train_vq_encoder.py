"""Train the VQ autoencoder whose frozen encoder a Discrete ViT needs.

python recipes/train_vq_encoder.py vq.safetensors --data-dir DIR
linf train --preset pyramid-discrete-vit-b16 --data-dir DIR --model-kwargs vq_encoder=vq.safetensors
"""

import argparse
from operator import methodcaller

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms

from linf_plugins import VQEncoder, load_dataset

COMMITMENT = 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output")
    parser.add_argument("--data-dir")
    parser.add_argument("--dataset")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    sizes = {"img-size": 224, "patch-size": 16, "codes": 1024, "code-dim": 256, "epochs": 10, "batch-size": 128}
    for name, default in (sizes | {"workers": 4}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    torch.manual_seed(0)
    crop = [transforms.RandomResizedCrop(args.img_size), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([methodcaller("convert", "RGB"), *crop, transforms.ToTensor()])
    images = load_dataset(args.data_dir, dataset=args.dataset, transform=transform)
    shuffle = not isinstance(images, torch.utils.data.IterableDataset)  # a stream shuffles itself
    loader = DataLoader(images, args.batch_size, shuffle, num_workers=args.workers)
    encoder = VQEncoder(3, args.patch_size, args.codes, args.code_dim)
    decoder = nn.Sequential(
        nn.Conv2d(args.code_dim, 256, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(256, 3 * args.patch_size**2, 1),
        nn.PixelShuffle(args.patch_size),
    )
    optimizer = torch.optim.AdamW(nn.ModuleList([encoder, decoder]).to(args.device).parameters(), 1e-3)
    idle = torch.full((args.codes,), torch.inf, device=args.device)  # steps since each code was last used

    for epoch in range(args.epochs):
        for batch, _ in loader:
            x = 2 * batch.to(args.device) - 1  # the Discrete ViT's normalisation
            latents = encoder.latents(x)
            with torch.no_grad():  # an unused code gets no gradient, so move it to where the data is
                flat, dead = latents.flatten(0, 2), idle > 50
                encoder.codebook[dead] = flat[torch.randint(len(flat), (int(dead.sum()),))]
                codes = (latents @ encoder.vectors().T).argmax(-1)
                idle = (idle + 1).masked_fill(dead, 0).index_fill(0, codes.flatten(), 0)
            chosen = encoder.vectors()[codes]
            error = F.mse_loss(decoder((latents + (chosen - latents).detach()).permute(0, 3, 1, 2)), x)
            pull = (chosen - latents.detach()).square() + COMMITMENT * (latents - chosen.detach()).square()
            optimizer.zero_grad()
            (error + pull.mean()).backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: squared error {error.item():.4f}, {len(codes.unique())} codes in the last batch")
        save_file(encoder.state_dict(), args.output)


if __name__ == "__main__":
    main()
