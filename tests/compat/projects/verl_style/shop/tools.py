from uuid import uuid4

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op


class StockTool(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self._instance_dict = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id = instance_id or str(uuid4())
        self._instance_dict[instance_id] = kwargs["create_kwargs"]["stock"]
        return instance_id, ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        seen = kwargs["agent_data"].extra_fields
        seen["calls"] = seen.get("calls", 0) + 1
        count = self._instance_dict[instance_id][parameters["item"]]
        return ToolResponse(text=f"{count} {self.config['unit']}, call {seen['calls']}"), 0.25, {}

    async def release(self, instance_id, **kwargs):
        del self._instance_dict[instance_id]
