//! Local servers, whose window is a setting of their own.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

const WINDOW_TOKENS: u64 = 4096;

/// Has a command print more than the window holds, and then answers. Like Ollama, it cuts what does not fit.
fn cutting() -> Provider {
    Provider::answering(|request| {
        let is_first = request.items.len() == 1 && request.user_texts() == ["Do the task."];
        let reply = if is_first { Reply::calls([shell("seq 100000")]) } else { Reply::say("Done.") };
        reply.usage(request.tokens().min(WINDOW_TOKENS), 5)
    })
}

/// Ollama knows the window only of a model that it has loaded.
fn ollama() -> Provider {
    let is_loaded = AtomicBool::new(false);
    cutting().serving(move |path| {
        let mut models = vec![json!({ "name": "other:latest", "context_length": 99_000 })];
        if is_loaded.fetch_or(path == "/api/generate", Ordering::SeqCst) {
            models.push(json!({ "name": "mock:latest", "context_length": WINDOW_TOKENS }));
        }
        path.starts_with("/api/").then(|| json!({ "models": models }))
    })
}

#[test]
fn a_local_server_is_asked_for_its_window_and_is_sent_no_more() {
    let llama = json!({ "default_generation_settings": { "n_ctx": WINDOW_TOKENS } });
    let studio = json!({ "data": [{ "id": "mock", "loaded_context_length": WINDOW_TOKENS }] });
    for (provider, model) in [
        (ollama(), "ollama/mock"),
        (ollama(), "compat/mock"),
        (cutting().serving(move |path| (path == "/props").then(|| llama.clone())), "compat/mock"),
        (cutting().serving(move |path| (path == "/api/v0/models").then(|| studio.clone())), "compat/mock"),
    ] {
        let ran = World::new().provider(&provider, Api::Chat).run(&["--model", model]).exits(0);
        assert_eq!(ran.all("context.limited")[0]["tokens"], WINDOW_TOKENS);
        assert_eq!((ran.all("context.compacted").len(), ran.all("model.retry").len()), (1, 0));
        assert!(provider.requests().iter().all(|request| request.tokens() < WINDOW_TOKENS));
    }
}

#[test]
fn a_prompt_that_cannot_fit_fails_with_the_remedy_even_if_the_server_only_cuts_it() {
    for (provider, requests) in [(ollama(), 0), (cutting(), 1)] {
        let world = World::new().provider(&provider, Api::Chat).env("TURNHOST_MODEL", "ollama/mock");
        let [code, message] = failure(world.cli(&["run", "--json", &"word ".repeat(16_000)]));
        assert_eq!((&*code, provider.count()), ("context_overflow", requests));
        assert!(message.contains("4096") && message.contains("OLLAMA_CONTEXT_LENGTH"), "{message}");
    }
}

#[test]
fn a_local_server_under_a_vendors_name_is_asked_too() {
    let studio = json!({ "data": [{ "id": "qwen3", "loaded_context_length": WINDOW_TOKENS }] });
    let provider = cutting().serving(move |path| (path == "/api/v0/models").then(|| studio.clone()));
    let world = World::new().env("OPENAI_BASE_URL", provider.url()).env("OPENAI_API_KEY", "lm-studio");
    let ran = world.run(&["--model", "openai/qwen3"]).exits(0);
    assert_eq!(ran.all("context.limited")[0]["tokens"], WINDOW_TOKENS);
    assert!(provider.requests().iter().all(|request| request.tokens() < WINDOW_TOKENS));
}

#[test]
fn a_count_that_fills_a_window_warns_of_a_prompt_a_little_larger_and_fails_one_much_larger() {
    let provider = Provider::answering(|_| Reply::say("Done.").usage(16_384, 5));
    let world = World::new().provider(&provider, Api::Chat);
    let run = |tokens: usize| world.cli(&["run", "--json", &"ab ".repeat(tokens)]);
    assert_eq!(warnings(&run(8000).exits(0)), "");
    assert_has(&warnings(&run(17_000).exits(0)), "probably cut it");
    assert_eq!(failure(run(25_000))[0], "context_overflow");
}

#[test]
fn a_prompt_that_grows_to_such_a_count_is_not_taken_for_a_cut_one_until_the_count_sticks() {
    for (counts, is_cut) in [([16_300, 16_384, 16_450], false), ([16_300, 16_384, 16_384], true)] {
        let provider = Provider::answering(move |request| match request.results().len() {
            step @ ..2 => Reply::calls([write(&format!("f{step}"), "1")]).usage(counts[step], 5),
            _ => Reply::say("Done.").usage(counts[2], 5),
        });
        let ran = World::new().provider(&provider, Api::Chat).cli(&["run", "--json", &"ab ".repeat(25_000)]);
        assert_eq!(!ran.all("context.limited").is_empty(), is_cut);
    }
}
