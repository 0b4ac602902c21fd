import re

from .base import BaseTool, register_tool


@register_tool
class CounterTool(BaseTool):
    tool_type = "counter"

    def parse_action(self, action):
        found = re.search(r"<add>(\d+)</add>", action)
        return (int(found[1]), True) if found else ("", False)

    def conduct_action(self, trajectory_id, action, extra_field):
        amount, is_valid = self.parse_action(action)
        env = self.load_env(trajectory_id)
        total = extra_field["start"] + amount + sum(each["action"] for each in env["previous_obs"])
        self.update_env(trajectory_id, env, amount, is_valid, extra_field, total)
        self.save_env(trajectory_id, env)
        return {"obs": f"\n<total>{total}</total>\n"}, total > 50, is_valid
