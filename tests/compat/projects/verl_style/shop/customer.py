from verl.interactions.base import BaseInteraction


class CustomerInteraction(BaseInteraction):
    def __init__(self, config):
        super().__init__(config)
        self._patience = {}

    async def start_interaction(self, instance_id=None, **kwargs):
        self._patience[instance_id] = self.config["patience"]
        return instance_id

    async def generate_response(self, instance_id, messages, **kwargs):
        self._patience[instance_id] -= 1
        is_right = kwargs["wanted"] in messages[-1]["content"]
        return is_right or not self._patience[instance_id], "Are you sure?", float(is_right), {}
