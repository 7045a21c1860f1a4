# @package _group_

# fairseq-hydra-train --config-dir configs --config-name transformer_lm task.data=/abs/data-bin

common:
  log_graph: true
  tensorboard_logdir: tensorboard

task:
  _name: language_modeling
  data: ???
  tokens_per_sample: 64

model:
  _name: transformer_lm
  decoder_layers: 2
  decoder_embed_dim: 64
  decoder_input_dim: 64
  decoder_output_dim: 64
  decoder_ffn_embed_dim: 256

criterion:
  _name: cross_entropy

dataset:
  batch_size: 8

optimizer:
  _name: adam

lr_scheduler:
  _name: fixed

optimization:
  lr: [0.001]
  max_update: 20
