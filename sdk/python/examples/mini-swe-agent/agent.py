"""mini-swe-agent with its own settings for actions that are parsed from text."""

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_textbased_model import LitellmTextbasedModel

from turnhost.worker import mini_swe_agent

config = get_config_from_spec("mini_textbased")
model = LitellmTextbasedModel(model_name="openai/gpt-5", **config["model"])
agent = DefaultAgent(model, LocalEnvironment(**config["environment"]), **config["agent"])

mini_swe_agent.run(agent)  # It was: agent.run(task)
