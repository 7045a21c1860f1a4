# @package _group_

# fairseq-hydra-train --config-dir configs --config-name roberta_later_steps task.data=/abs/data-bin

common:
  log_graph_at: [0, 10]
  tensorboard_logdir: tensorboard

task:
  _name: masked_lm
  data: ???
  tokens_per_sample: 64

model:
  _name: roberta
  max_positions: 64
  encoder_layers: 2
  encoder_embed_dim: 64
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 4

criterion:
  _name: masked_lm

dataset:
  batch_size: 8

optimizer:
  _name: adam

lr_scheduler:
  _name: fixed

optimization:
  lr: [0.001]
  max_update: 20
