"""The flags for a tiny run of each model family and each adversary."""

NET = "--model-kwargs width=64 --crop-pad 1 --crop-prob 0.5 --hflip 0.5"
VIT = "--preset pyramid-vit-cifar10 --img-size 8 --model-kwargs patch_size=4 embed_dim=16 depth=1"
METHODS = [
    f"{NET} --relaxation lp --model-ema",
    f"{NET} --relaxation lse --temperature-end 90",
    "--model linf_dist_hybrid_tiny --model-kwargs width=64 head_width=8",
    "--model linf_sortnet_tiny --model-kwargs width=16 --relaxation lse --loss hinge",
    "--model linf_sortnet_hybrid_tiny --model-kwargs width=16 head_width=8",
    "--model linf_dist_conv_tiny --model-kwargs width=2 head_width=8",
    "--model relu_mlp_tiny --model-kwargs width=16 --loss crown-ibp",
    "--model relu_conv_tiny --model-kwargs width=2 head_width=8 --loss crown-ibp",
    "--model groupsort_mlp_tiny --model-kwargs width=16",
    *(
        f"{VIT} --adversary {name}"
        for name in ("none", "pixel --attack-steps 2", "random-pyramid", "universal-pyramid")
    ),
    f"{VIT} --aa rand-m9-n2 --mixup 0.5 --reprob 0.5 --bce-loss --grad-accum-steps 2 --train-crop-mode rrc",
    "--model test_resnet --img-size 8 --adversary pyramid --attack-steps 1 --pyramid-scales 4 2 1",
]
