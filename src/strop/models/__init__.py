"""transformers' models as the sampler and the learner both run them: over a token tree, with strop's attention.

Start with `model.py`, whose `Model` wraps one network on one device. `settings.py` is the recipe's `model` section.
`layers.py` runs the decoder layers, `flat.py` is the fallback for models that cannot run over a tree, `hardware.py`
chooses the device, and `lora.py`, `critic.py`, `experts.py` and `rope.py` each add one feature. The folders hold the
attention layouts (`attention/`), the optional fast paths (`fast_paths/`), reading and writing model folders
(`loading/`), the memory model (`memory/`) and images (`vision/`).
"""
