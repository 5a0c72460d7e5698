"""The largest value of each count, by its name in Python. Nothing heavy is imported here."""

MOST = {
    "eval_tokens": 10**7,
    "gradient_accumulation_steps": 10**6,
    "lora_r": 2**14,
    "max_length": 10**7,
    "max_steps": 10**8,
    "num_train_epochs": 10**5,
    "per_device_train_batch_size": 10**6,
    "samples": 10**9,
}
