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
