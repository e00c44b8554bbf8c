//! The workspace's Agent Skills.

use std::fs;

use serde_json::json;

use crate::support::{provider::*, *};

fn skill(world: &World, folder: &str, text: impl AsRef<[u8]>) {
    let folder = world.workspace().join(folder);
    fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join("SKILL.md"), text)).unwrap();
}

#[test]
fn skills_are_offered_by_name_and_description_and_read_on_demand() {
    let provider = Provider::replying([
        Reply::calls([
            call("read", json!({"path": ".agents/skills/pdf/SKILL.md"})),
            write("skills/late/SKILL.md", "---\ndescription: Late.\n---\n"),
        ]),
        Reply::say("One."),
        Reply::say("Two."),
    ]);
    let world = World::new().provider(&provider, Api::Chat);
    let pdf = "---\nname: pdf-forms\ndescription: >-\n  Fills in\n  PDF forms.\nmetadata:\n  a: 1\n---\nUse qpdf.\n";
    skill(&world, ".agents/skills/pdf", pdf);
    skill(&world, ".claude/skills/pdf", pdf);
    skill(
        &world,
        ".claude/skills/db",
        "\u{feff}---\r\ndescription: Use when: a table\r\n  changes\r\n---\r\n",
    );
    let wide = "\u{feff}---\nname: ship\ndescription: \"Ships \\\"it\\\".\"\n---".encode_utf16();
    skill(&world, "skills/ops/ship", wide.flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    skill(&world, "skills/manual", "---\ndescription: Deploys.\ndisable-model-invocation: true\n---\n");
    skill(&world, "skills/bare", "# No front matter");
    skill(&world, "node_modules/other/skills/theirs", pdf.replace("pdf-forms", "theirs"));

    let ran = world.run(&[]).exits(0);
    let first = &provider.requests()[0];
    assert_eq!(
        first.system.lines().filter(|line| line.starts_with("- ")).collect::<Vec<_>>(),
        [
            "- db (.claude/skills/db/SKILL.md): Use when: a table changes",
            "- pdf-forms (.agents/skills/pdf/SKILL.md): Fills in PDF forms.",
            "- ship (skills/ops/ship/SKILL.md): Ships \"it\".",
        ]
    );
    assert!(!first.body.contains("qpdf") && ran.outputs()[0] == pdf);
    let warnings = ran.warnings();
    assert!(warnings.len() == 1 && warnings[0].contains("skills/bare/SKILL.md was left out"), "{warnings:?}");
    world.run(&["--continue"]).exits(0);
    assert!(provider.last().extends(first));
}

#[test]
fn their_list_is_bounded_and_no_link_leads_out_of_the_workspace() {
    let provider = Provider::replying([Reply::say("Done.")]);
    let world = World::new().provider(&provider, Api::Chat).env("TURNHOST_CONTEXT_TOKENS", "16000");
    for number in 0..20 {
        skill(&world, &format!("skills/{number}"), format!("---\ndescription: {}\n---", "é".repeat(5000)));
    }
    skill(&world, "../outside", "---\ndescription: Private.\n---");
    std::os::unix::fs::symlink("../../outside", world.workspace().join("skills/linked")).unwrap();
    let warnings = world.run(&[]).exits(0).warnings().concat();
    assert_has(&warnings, "18 of 20 skills were left out");
    assert_eq!(provider.last().system.matches('é').count(), 2 * 1024);
    assert!(!provider.last().system.contains("Private."));
}
