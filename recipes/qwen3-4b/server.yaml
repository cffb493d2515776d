# Untested: this has not run on GPUs. Give it after grpo.yaml, to generate on a vLLM server.

vllm_mode: server
vllm_server_base_url: http://127.0.0.1:8000
vllm_server_timeout: 600

# 4 ranks x 2 x 16 = 128 rollouts in a step.
gradient_accumulation_steps: 16
