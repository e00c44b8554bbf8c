//! A secret that the host adds to requests, and the addresses that it is bound to.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_NO_PAD},
};
use hyper::{
    Method,
    header::{HeaderName, HeaderValue},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use turnhost_contracts::{Error, ErrorCode};
use url::Url;

use super::pattern::Target;
use crate::{
    http_client,
    secret::{Secret, Variables, names_a_secret},
};

const URL_RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A chain of servers may decode a path once each.
const DECODINGS_MAX: usize = 4;

/// A `[credentials.NAME]` table.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CredentialSettings {
    pub from_env: String,
    pub url: String,
    pub header: String,
    pub methods: Option<Vec<String>>,
}

impl CredentialSettings {
    /// Checks everything but the variable's value.
    pub(crate) fn check(&self, name: &str) -> Result<(), Error> {
        Credential::new(name, self, Secret::new("")).map(drop)
    }
}

pub(crate) struct Credential {
    pub(super) name: String,
    pub(super) url: Url,
    pub(super) header: (HeaderName, HeaderValue),
    methods: Option<Vec<Method>>,
    secrets: Vec<Secret>,
}

impl Credential {
    pub(crate) fn open(
        name: &str,
        settings: &CredentialSettings,
        variables: &Variables,
    ) -> Result<Self, Error> {
        settings.check(name)?;
        let variable = &settings.from_env;
        let unset = || invalid(name, &format!("the variable {variable} is not set; set it"));
        Self::new(name, settings, variables.secret(variable).ok_or_else(unset)?)
    }

    /// No error repeats a value, in case the secret was pasted into the wrong key.
    fn new(name: &str, settings: &CredentialSettings, token: Secret) -> Result<Self, Error> {
        let invalid = |problem: &str| invalid(name, problem);
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
            return Err(invalid("the name may hold only letters, digits, _ and -"));
        }
        if !names_a_secret(&settings.from_env) {
            return Err(invalid("from_env must be the name of a variable"));
        }
        let url = http_client::parse_url(&settings.url)
            .map_err(|why| invalid(&format!("url is not a URL: {why}")))?;
        if Target::of(&url).is_none() || url.as_str() != http_client::shown(&url) {
            return Err(invalid(
                "url must be a scheme, one host, and an optional port and path, with nothing else",
            ));
        }

        let form = "header must be like \"Authorization: Bearer {}\", where {} stands for the secret";
        let (header, template) = settings.header.split_once(':').ok_or_else(|| invalid(form))?;
        let header = HeaderName::try_from(header.trim()).map_err(|_| invalid(form))?;
        if !template.contains("{}") || HeaderValue::try_from(template).is_err() {
            return Err(invalid(form));
        }
        let mut text = template.trim().replace("{}", token.expose());
        let mut secrets = encodings(token.expose());
        // Base64 has no colon, so this is a user and password that are still to be encoded.
        if let Some(pair) = text.strip_prefix("Basic ").filter(|pair| pair.contains(':')) {
            secrets.push(Secret::new(&STANDARD.encode(pair)));
            text = format!("Basic {}", STANDARD.encode(pair));
        }
        secrets.extend(encodings(&text));
        let mut value = HeaderValue::try_from(text)
            .map_err(|_| invalid(&format!("{} holds a control character", settings.from_env)))?;
        value.set_sensitive(true);

        let method = |name: &String| name.trim().to_ascii_uppercase().parse().ok();
        let methods = settings.methods.as_ref().map(|names| {
            let methods =
                names.iter().map(method).collect::<Option<Vec<_>>>().filter(|list| !list.is_empty());
            methods.ok_or_else(|| invalid("methods must be a list such as [\"GET\", \"POST\"]"))
        });
        Ok(Self {
            name: name.to_owned(),
            url,
            header: (header, value),
            methods: methods.transpose()?,
            secrets,
        })
    }

    /// The secret, in each form that a server might echo it in.
    pub(crate) fn secrets(&self) -> &[Secret] {
        &self.secrets
    }

    /// The variable that gives commands the loopback address that stands for the credential's URL.
    pub(super) fn variable(&self) -> String {
        format!("TURNHOST_CREDENTIAL_{}_URL", self.name.to_ascii_uppercase().replace('-', "_"))
    }

    /// The bound path, with no slash at its end.
    pub(super) fn prefix(&self) -> &str {
        self.url.path().trim_end_matches('/')
    }

    /// Whether `url` lies within the binding, however its server goes on to read the path.
    pub(super) fn covers(&self, url: &Url) -> bool {
        let mut asked = url.path().split('/');
        let is_next =
            |bound| asked.next().is_some_and(|next| percent_decode_str(next).eq(percent_decode_str(bound)));
        url.scheme() == self.url.scheme()
            && Target::of(url) == Target::of(&self.url)
            && self.prefix().split('/').all(is_next)
            && !asked.any(may_traverse_up)
    }

    pub(super) fn allows(&self, method: &Method) -> bool {
        // TRACE exists to echo the request.
        method != Method::TRACE && self.methods.as_ref().is_none_or(|methods| methods.contains(method))
    }
}

/// Parsing removed plain dot segments. This finds those that a server's own decoding would produce.
fn may_traverse_up(segment: &str) -> bool {
    let mut text = segment.to_owned();
    for _ in 0..DECODINGS_MAX {
        let Ok(decoded) = percent_decode_str(&text).decode_utf8() else { return true };
        if decoded == text {
            let mut parts = text.split(|c: char| "/\\;?#".contains(c) || c.is_control());
            return parts.any(|part| part.trim() == "..");
        }
        text = decoded.into_owned();
    }
    true
}

/// The forms in which a server might echo a secret.
pub(super) fn encodings(secret: &str) -> Vec<Secret> {
    let escaped = utf8_percent_encode(secret, URL_RESERVED).to_string();
    let mut forms = vec![secret.to_owned(), escaped, secret.replace('/', "\\/"), STANDARD.encode(secret)];
    // Inside longer base64 the secret has three possible alignments, and its neighbours change its edges.
    for offset in 0..3_usize {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], secret.as_bytes()].concat());
        let inner =
            encoded.get((offset * 4).div_ceil(3)..(offset + secret.len()) * 4 / 3).unwrap_or_default();
        forms.extend([inner.to_owned(), inner.replace('+', "-").replace('/', "_")]);
    }
    forms.sort();
    forms.dedup();
    forms.iter().map(|form| Secret::new(form)).collect()
}

fn invalid(name: &str, problem: &str) -> Error {
    Error::new(ErrorCode::InvalidSettings, format!("in [credentials.{name}], {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        network::tests::{TOKEN, credential, settings},
        secret::Mask,
    };

    #[test]
    fn a_binding_is_a_scheme_host_port_and_whole_segments() {
        let bound = credential(&settings("https://api.example/repos/acme/"));
        let covers = |url: &str| bound.covers(&url.parse().unwrap());
        for path in ["acme", "acme/", "acme/a?b=../..", "%61cme/a", "x/../acme/a", "acme/a%2Fb", "acme/a...b"]
        {
            assert!(covers(&format!("https://API.example:443/repos/{path}")), "{path}");
        }
        for path in [
            "",
            "acme-corp",
            "Acme",
            "acme%2Fa",
            "acme/../x",
            "acme/%2e%2E/x",
            "acme\\..\\x",
            "acme/..%2Fx",
            "acme/..%5cx",
            "acme/%252e%252e/x",
            "acme/..;/x",
            "acme/..%00",
            "acme/%c0%ae%c0%ae/x",
        ] {
            assert!(!covers(&format!("https://api.example/repos/{path}")), "{path}");
        }
        for origin in
            ["http://api.example:443", "https://api.example:444", "https://api.example@a.api.example"]
        {
            assert!(!covers(&format!("{origin}/repos/acme/")), "{origin}");
        }
    }

    #[test]
    fn the_secret_is_masked_inside_any_base64() {
        let mask = Mask::new(credential(&settings("https://a.example")).secrets());
        for before in ["", "a", "ab", "user:"] {
            assert!(
                mask.text(&STANDARD.encode(format!("{before}{TOKEN}!"))).contains("[secret]"),
                "{before}"
            );
        }
    }

    #[test]
    fn basic_credentials_are_encoded() {
        let header = "Authorization: Basic me:{}".to_owned();
        let basic = credential(&CredentialSettings { header, ..settings("https://a.example") });
        assert_eq!(basic.header.1, format!("Basic {}", STANDARD.encode(format!("me:{TOKEN}"))));
    }

    #[test]
    fn bad_settings_are_refused_by_key() {
        let good = || settings("https://a.example");
        for (bad, key) in [
            (settings("a.example"), "url"),
            (settings("https://*.example"), "url"),
            (settings("https://me:pasted@a.example"), "url"),
            (settings("https://a.example/?pasted"), "url"),
            (CredentialSettings { header: "Authorization: pasted".into(), ..good() }, "header"),
            (CredentialSettings { from_env: "pasted-1".into(), ..good() }, "from_env"),
            (CredentialSettings { methods: Some(Vec::new()), ..good() }, "methods"),
        ] {
            let message = bad.check("c").unwrap_err().message;
            assert!(message.contains(key) && !message.contains("pasted"), "{message}");
        }
        let unset = Credential::open("c", &good(), &Variables::default()).err().unwrap();
        assert!(unset.message.contains("SERVICE_TOKEN is not set"), "{unset}");
    }
}
