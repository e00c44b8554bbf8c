//! Names for MCP servers that other programs have named. Both the library and the binary compile this file.

pub(crate) const BYTES_MAX: usize = 32;

/// Other clients allow any name for a server. It prefixes the names of its tools, whose characters providers restrict.
pub(crate) fn sanitise(name: &str) -> String {
    let mut sanitised =
        String::from(if name.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "mcp-" });
    for c in name.chars() {
        if c.is_ascii_alphanumeric() {
            sanitised.push(c);
        } else if !sanitised.ends_with(['-', '_']) {
            sanitised.push(if c == '_' { c } else { '-' });
        }
    }
    sanitised.truncate(BYTES_MAX);
    sanitised.trim_end_matches(['-', '_']).to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_name_is_made_to_fit_and_a_fitting_one_is_kept() {
        let names = ["my_files-2", "My  Server (work)", "3d__print", "日本", &"a.".repeat(40)];
        assert_eq!(
            names.map(super::sanitise),
            ["my_files-2", "My-Server-work", "mcp-3d_print", "mcp", &["a"; 16].join("-")]
        );
    }
}
