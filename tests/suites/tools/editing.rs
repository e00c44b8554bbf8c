//! Edits that miss, and several edits at once.

use super::*;

const CODE: &str =
    "def greet(name):\r\n\tprint(“hello”, name) \r\n\treturn 1\r\n\r\ndef part():\r\n\treturn 1\r\n";

fn edit(old: &str) -> Value {
    call("edit", json!({"path": "a.py", "old": old, "new": "x"}))
}

#[test]
fn a_miss_shows_the_nearest_text_and_what_differs() {
    let world = World::new().env("TURNHOST_API_KEY", "sk-0123456789abcdef");
    let content =
        format!("{CODE}key = 'sk-0123456789abcdef' # the key\n{}middle(1, 2){0}\n", "é".repeat(9000));
    put(&world, "a.py", &content);
    let cases = [
        (
            "print(\"hello\", name)",
            "Line 2 has `“` (U+201C) where `old` has `\"`.",
            "2:\tprint(“hello”, name) \n",
        ),
        (
            "def part():\n    return 1",
            "Line 6 has a tab where `old` has a space.",
            "5:def part():\n6:\treturn 1\n",
        ),
        ("name)\n\treturn 1", "Line 2 has a space where `old` has its end.", "name) \n3:\treturn 1\n"),
        ("def greet(nome):", "Line 1 has `a` where `old` has `o`.", ":\n1:def greet(name):\n"),
        ("key = 'other' # the key", "Line 7", "7:key = '[secret]' # the key\n"),
        ("middle(1,2)", "Line 8 has a space", "éé…\n"),
        ("return 1", "occurs 2 times", "lines:\n3:\treturn 1\n6:\treturn 1\n"),
        ("SELECT * FROM users", "does not occur", "copy the text exactly."),
        ("  \n ", "does not occur", "copy the text exactly."),
    ];
    let (world, outputs) = told(world, cases.map(|(old, ..)| edit(old)));
    for ((_, cause, ending), output) in cases.iter().zip(&outputs) {
        assert!(output.contains(cause) && output.ends_with(ending) && output.len() < 1000, "{output}");
    }
    assert_has(&outputs[5], "middle(1, 2)");
    assert_eq!(world.read("a.py"), content);
}

#[test]
fn several_replacements_are_made_all_or_none() {
    let world = World::new();
    put(&world, "a.py", CODE);
    let rename = json!({"old": "greet", "new": "hail"});
    let world = assert_told(
        world,
        "edit",
        [
            (
                json!({"path": "a.py", "edits": [rename, {"old": "zzz", "new": ""}]}),
                "Cannot edit a.py: nothing was changed, since edit 2 of 2 failed, on the result of those before it: \
                 `old` does not occur in it. Read the file, and copy the text exactly.",
            ),
            (
                json!({"path": "a.py", "old": "greet"}),
                "The arguments are not valid: give both `old` and `new`, or give `edits`.",
            ),
            (
                json!({"path": "a.py", "old": "", "new": "", "edits": [
                    rename, {"old": "hail(name):\n", "new": "hail():\n\tpass\n"}, {"old": "1", "new": "2", "all": true},
                ]}),
                "Replaced 4 occurrences.",
            ),
        ],
    );
    assert_eq!(world.read("a.py"), CODE.replace("greet(name):", "hail():\r\n\tpass").replace('1', "2"));
}

#[test]
fn an_approval_shows_every_replacement() {
    let edits = json!([{"old": "a\n", "new": "A\n"}, {"old": "c\n", "new": "C\n"}]);
    let world =
        World::new().script([calls([call("edit", json!({"path": "f", "edits": edits}))]), say("Done.")]);
    put(&world, "f", "a\nb\nc\n");
    let run = world.run(&["--ask", "edit"]).exits(3).id();
    let shown = world.cli(&["show", &run]).exits(0).stdout;
    let lines: Vec<_> = shown.lines().map(|line| line.trim_start_matches([' ', '│'])).collect();
    assert!(lines.windows(5).any(|lines| lines == ["-a", "+A", "b", "-c", "+C"]), "{shown}");
}
