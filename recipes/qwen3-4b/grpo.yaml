# Untested: this has not run on GPUs. GRPOConfig fields, for `gymwright train --config`.

model_init_kwargs:
  dtype: bfloat16 # TRL would load float32
bf16: true
ddp_find_unused_parameters: false
chat_template_kwargs:
  enable_thinking: false

# 8 ranks x 2 x 8 = 128 rollouts in a step: 16 tasks, in groups of 8.
num_generations: 8
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
per_device_eval_batch_size: 4

max_completion_length: 4096 # all of a rollout's turns and results
max_tool_calling_iterations: 16
temperature: 1.0

# A vLLM engine beside the trainer on each GPU.
use_vllm: true
vllm_mode: colocate
vllm_tensor_parallel_size: 1
vllm_gpu_memory_utilization: 0.35
vllm_max_model_length: 12288 # the prompt, with its tools, and the completion

learning_rate: 1.0e-5 # for LoRA
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
beta: 0.0
max_steps: 200
save_steps: 25
