# Discrete ViT-B/16. Add --model-kwargs vq_encoder=FILE, made by recipes/train_vq_encoder.py.
# The adversary is the paper's. Settings that differ from pyramid-vit-b16 are this project's choice, and were never run to the end.
base: pyramid-vit-b16
model: discrete_vit_base_patch16_224
model-kwargs: {proj_drop_rate: 0.1, pos_drop_rate: 0.1}
