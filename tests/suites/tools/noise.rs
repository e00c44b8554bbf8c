//! Results without what only a terminal or a browser has a use for.

use hyper::Response;

use super::*;

#[test]
fn a_command_loses_its_colours_and_the_middle_of_its_progress_bar() {
    let world = World::new().env("TURNHOST_API_KEY", "sk-0123456789abcdef");
    put(&world, "key", "sk-0123456789abcdef\n");
    let cases = [
        (r"printf '\033[1;31mFAILED\033[0m a\r\nb\r\n'", "FAILED a\r\nb\r\n"),
        ("grep --color=always 3456 key", "[secret]\n"),
        (r"printf '%s\r' $(seq 50000); echo done", "1\r2\r3\r[49997 more states that CR overwrote]\rdone\n"),
    ];
    assert_told(world, "shell", cases.map(|(command, output)| (json!({"command": command}), output)));
}

#[test]
fn http_gives_a_page_as_text_unless_it_is_asked_not_to() {
    let page = format!(
        "<!doctype html><meta charset=iso-8859-1><title>Caf\u{e9}</title><style>{}</style>\
         <script>if (a<b) write('</p>')</script><svg><svg/><title>icon</title></svg>\n<h2>Set  up</h2>\n\
         <p>Read\n<a href='../guide?a=1&amp;b=2'> the <b>guide</b></a>, &lt;then&gt; run <code>make</code>.\
         <ul><li><p>one<li>two</ul><table><tr><th>a<th>b<tr><td><p>1<td>2</table><pre>if x:\n    <b>go</b>()</pre>",
        "a { color: red }".repeat(3000)
    );
    let site = Service::start(move |request| {
        let (kind, body) = match request.uri().path() {
            "/data" => ("application/json", br#"{"a": "<b>"}"#.to_vec()),
            "/deep" => ("text/html", ("<div><table>".repeat(50_000) + "end").into_bytes()),
            _ => ("Text/HTML", encoding_rs::WINDOWS_1252.encode(&page).0.into_owned()),
        };
        Response::builder().header("content-type", kind).body(body.into()).unwrap()
    });
    let get = |path: &str, raw: bool| call("http", json!({"url": site.url(path), "raw": raw}));
    let world = World::new().script([
        calls([
            get("/docs/start", false),
            get("/docs/start", true),
            get("/data", false),
            get("/deep", false),
        ]),
        say("Done."),
    ]);
    let outputs = world
        .run(&["--allow", "http", "--allow-host", &site.address.to_string()])
        .exits(0)
        .outputs_in_order();
    let bodies: Vec<_> = outputs.iter().map(|output| output.split_once("\n\n").unwrap().1).collect();
    let note = "\n[This is the page's text. Set `raw` for its HTML.]";
    let text = format!(
        "Café\n\n## Set up\n\nRead [the guide]({}), <then> run `make`.\n- one\n- two\n\n| a | b\n| 1 | 2\n\n\
         ```\nif x:\n    go()\n```{note}",
        site.url("/guide?a=1&b=2")
    );
    assert_eq!([bodies[0], bodies[2], bodies[3]], [&text, r#"{"a": "<b>"}"#, &format!("end{note}")]);
    assert!(bodies[1].starts_with("<!doctype html>"));
}
