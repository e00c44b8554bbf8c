//! What people's agents do beyond the examples.

use serde_json::json;

use super::*;

/// Waits for a shell command, steers the run meanwhile, and gives its reply.
#[track_caller]
fn steered(world: &World) -> Value {
    let mut live = world.start(&with_picture(world));
    live.until("tool.started");
    world.cli(&["steer", &live.id(), "Use tabs."]).exits(0);
    live.until("input.received");
    fs::write(world.workspace().join("go"), "").unwrap();
    live.finish().exits(0).stopped()["reply"].clone()
}

const WAITING: &str = "until [ -e go ]; do sleep 0.01; done";

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn the_agents_sdk_keeps_its_settings_clients_streams_and_listed_models() {
    let code = r#"
from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, function_tool, handoff
from openai import AsyncOpenAI
from pydantic import BaseModel
from turnhost.worker import openai_agents
class Answer(BaseModel):
    words: str
@function_tool
def search(query: str) -> str:
    "Searches the wiki."
    return "On page 7."
client = AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1:9")
helper = Agent(name="Helper", instructions="Help.", model=OpenAIChatCompletionsModel("small", client))
finisher = Agent(name="Finisher", model="gpt-5", output_type=Answer, model_settings=ModelSettings(max_tokens=77),
                 tools=[search, helper.as_tool("ask", "Asks.", on_stream=lambda _: None)])
openai_agents.run(Agent(name="First", handoffs=[handoff(finisher, tool_name_override="pass_on")]))"#;
    let provider = Provider::replying([
        calling("nonesuch", json!({})),
        calling("pass_on", json!({})),
        Reply::calls([call("own_search", json!({ "query": "x" })), shell(WAITING)]),
        calling("ask", json!({ "input": "Why?" })),
        Reply::say("Because."),
        Reply::say(r#"{"words": "Done."}"#),
    ]);
    let world = program(code, &provider);
    let manifest = fs::read_to_string(world.path("agent/worker.toml")).unwrap();
    fs::write(world.path("agent/worker.toml"), format!("models = ['compat/small']\n{manifest}")).unwrap();
    assert_eq!(steered(&world), r#"{"words": "Done."}"#);

    let (helper, last) = (provider.requests()[4].clone(), provider.last());
    assert_eq!((&*helper.model, helper.user_texts(), &*last.model), ("small", vec!["Why?"], "mock"));
    assert_eq!((last.results()[2], last.results()[4]), ("On page 7.", "Because."));
    assert_eq!(last.user_texts(), ["Do the task.", "Use tabs."]);
    assert_has(&last.body, "tokens\":77");
    assert_eq!(last.images().len(), 1);
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn a_graph_of_ones_own_runs_asynchronously_and_an_agent_gives_structured_output() {
    let code = r#"
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from turnhost.worker import langgraph
model = langgraph.model().bind_tools(langgraph.tools())
async def think(state): return {"messages": [await model.ainvoke(state["messages"])]}
graph = StateGraph(MessagesState).add_node(think).add_node(ToolNode(langgraph.tools()))
graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
langgraph.run(graph.compile(checkpointer=InMemorySaver()), asynchronous=True)"#;
    let provider = Provider::replying([
        Reply::calls([shell(WAITING), shell("exit 3")]),
        Reply::say("Done."),
        Reply::calls([call("double", json!({ "number": 4 })), shell("echo hello")]),
        calling("Answer", json!({ "number": 8 })),
    ]);
    let world = program(code, &provider);
    assert_eq!(steered(&world), "Done.");
    assert_eq!(provider.last().user_texts(), ["Do the task.", "Use tabs."]);
    assert_has(provider.last().results()[1], "Exit code 3");
    assert_eq!(provider.last().images().len(), 1);

    let code = r#"
from langchain.agents import create_agent
from pydantic import BaseModel
from turnhost.worker import langgraph
class Answer(BaseModel):
    number: int
def double(number: int) -> int:
    "Doubles."
    return 2 * number
langgraph.run(create_agent(langgraph.model(), [double], response_format=Answer))"#;
    fs::write(world.path("agent/agent.py"), code).unwrap();
    assert_eq!(follow_up(&world, "Double 4."), r#"{"number": 8}"#);
    assert_eq!(provider.last().results()[2..], ["8", "hello\n"]);
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn pydantic_ai_delegates_to_an_agent_with_a_providers_model_and_passes_images_on() {
    let code = r#"
from pydantic_ai import Agent, NativeOutput, RunContext
from turnhost.worker import pydantic_ai
poet = Agent("openai:gpt-5", instructions="Rhyme.", output_type=NativeOutput(list[str]), defer_model_check=True)
agent = Agent(instructions="Lead.", deps_type=str)
@agent.tool
async def rhyme(context: RunContext[str]) -> str:
    return (await poet.run(context.deps)).output[0]
async def watch(context, events):
    async for _ in events: pass
pydantic_ai.run(agent, deps="cat", event_stream_handler=watch)"#;
    let provider = Provider::replying([
        Reply::calls([call("read", json!({ "path": "picture.png" })), call("rhyme", json!({}))]),
        Reply::say(r#"{"response": ["hat"]}"#),
        Reply::say("Done."),
    ]);
    let world = program(code, &provider);
    fs::copy(repository().join("docs/console.png"), world.workspace().join("picture.png")).unwrap();
    assert_eq!(world.run(&["--attach", "picture.png"]).exits(0).stopped()["reply"], "Done.");
    let (poet, last) = (provider.requests()[1].clone(), provider.last());
    assert_eq!((&*poet.system, poet.user_texts()), ("Rhyme.", vec!["cat"]));
    assert_eq!((last.results()[1], last.images().len()), ("hat", 2));
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn mini_swe_agent_also_calls_its_bash_tool_without_litellm() {
    let code = r#"
from turnhost.worker import mini_swe_agent
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
import sys
config = get_config_from_spec("mini")
config["model"]["model_kwargs"] = {"stop": "END", "tool_choice": "required"}
assert "litellm" not in sys.modules
mini_swe_agent.run(DefaultAgent(mini_swe_agent.Model(**config["model"]), mini_swe_agent.Environment(), **config["agent"]))"#;
    let bash = |command: &str| calling("bash", json!({ "command": command }));
    let provider = Provider::replying([
        bash(WAITING),
        bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT").saying("All done."),
    ]);
    assert_eq!(steered(&program(code, &provider)), "All done.");
    assert_eq!(
        (provider.last().tools.clone(), provider.last().user_texts()[1]),
        (vec!["bash".into()], "Use tabs.")
    );
    assert_has(provider.last().results()[0], r#""returncode": 0"#);
    let last = provider.last();
    assert_eq!(
        (last.images().len(), &last.json()["stop"], &last.json()["tool_choice"]),
        (1, &json!(["END"]), &json!("required"))
    );
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn mini_swe_agent_hears_of_the_work_before_a_fork_and_submits_nothing_that_was_cut() {
    let code = r#"
from turnhost.worker import mini_swe_agent
from minisweagent.agents.default import DefaultAgent
model, environment = mini_swe_agent.Model(), mini_swe_agent.Environment()
mini_swe_agent.run(DefaultAgent(model, environment, system_template="Work.", instance_template="{{task}}"))"#;
    let provider = Provider::replying([
        Reply::calls([shell("expr 6 '*' 7")]),
        Reply::say("Done."),
        calling("bash", json!({ "command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; seq 20000" })),
    ]);
    let world = program(code, &provider);
    let run = world.run(&["--worker", "rust"]).exits(0).id();
    let forked = world.cli(&["fork", &run, "--at", "1", "--worker", "../agent"]).exits(1);
    assert_has(&forked.stderr, "the submission is over the 32 KiB");
    let last = provider.last();
    assert_has(last.user_texts()[0], "You ran shell: {\"command\": \"expr 6 '*' 7\"}\nIts result ends: 42\n");
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn pydantic_ai_keeps_a_wrapped_toolset_and_takes_the_fallback_of_a_providers_tool() {
    let code = r#"
from pydantic_ai import Agent, FunctionToolset
from pydantic_ai.capabilities import WebSearch
from turnhost.worker import pydantic_ai
def search(query: str) -> str: return "On page 7."
def look_up(query: str) -> str: return "On the web."
agent = Agent(capabilities=[WebSearch(local=look_up)])
pydantic_ai.run(agent, toolsets=[FunctionToolset([search]).filtered(lambda *_: True)])"#;
    let asks = ["own_search", "look_up"].map(|tool| call(tool, json!({ "query": "x" })));
    let provider = Provider::replying([Reply::calls(asks), Reply::say("Done.")]);
    program(code, &provider).run(&[]).exits(0);
    assert_eq!(provider.last().results(), ["On page 7.", "On the web."]);
}
