//! The rules for the variables that users give to a sandbox.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use turnhost_contracts::{
    Error, ErrorCode,
    limits::{ENV_BYTES_MAX, ENV_ENTRIES_MAX, ENV_NAME_BYTES_MAX, ENV_VALUE_BYTES_MAX, check_bytes},
};

use crate::secret::is_variable;

const RESERVED_PREFIX: &str = "TURNHOST_";

/// Variables that have passed every check. Values may be secrets, so only names print.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub(crate) struct Environment(BTreeMap<String, String>);

impl Environment {
    /// Checks one layer. Of two pairs with one name, the later wins.
    pub(crate) fn new(pairs: impl IntoIterator<Item = (String, String)>) -> Result<Self, Error> {
        let mut variables = BTreeMap::new();
        for (name, value) in pairs {
            check(&name, &value)?;
            variables.insert(name, value);
        }
        Self(variables).within_limits()
    }

    /// Joins layers, of which later ones win, and checks the whole against the limits.
    pub(crate) fn merge(layers: &[&Environment]) -> Result<Self, Error> {
        Self(layers.iter().flat_map(|layer| layer.0.clone()).collect()).within_limits()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        self.0.clone().into_iter()
    }

    fn within_limits(self) -> Result<Self, Error> {
        let count = self.0.len();
        if count > ENV_ENTRIES_MAX {
            let message = format!(
                "the environment has {count} variables, over its limit of {ENV_ENTRIES_MAX}; remove some"
            );
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let serialised = serde_json::to_vec(&self).expect("a map of strings is valid JSON");
        check_bytes("the environment, with all its layers merged,", serialised.len(), ENV_BYTES_MAX)?;
        Ok(self)
    }
}

fn check(name: &str, value: &str) -> Result<(), Error> {
    check_bytes("a variable's name", name.len(), ENV_NAME_BYTES_MAX)?;
    let fault = if !is_variable(name) {
        "is not a valid name; use letters, digits and `_`, and do not start with a digit"
    } else if name.to_ascii_uppercase().starts_with(RESERVED_PREFIX) {
        "starts with TURNHOST_, which is reserved for the host; choose another name"
    } else if value.chars().any(|character| character.is_control() && character != '\t') {
        "has a control character other than a tab in its value; remove it, or encode the value"
    } else {
        return check_bytes(&format!("the value of {name}"), value.len(), ENV_VALUE_BYTES_MAX);
    };
    Err(Error::new(ErrorCode::InvalidInput, format!("the variable {name:?} {fault}")))
}

impl TryFrom<BTreeMap<String, String>> for Environment {
    type Error = Error;

    fn try_from(variables: BTreeMap<String, String>) -> Result<Self, Error> {
        Self::new(variables)
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(name: &str, value: &str) -> Result<Environment, Error> {
        Environment::new([(name.into(), value.into())])
    }

    #[test]
    fn names_and_values_follow_the_rules() {
        for name in ["_", "a1", "MY_TURNHOST_RUN_ID", "TURNHOST", "TURNHOSTX_A", &"N".repeat(256)] {
            assert_eq!(one(name, "").unwrap().names(), [name]);
        }
        for name in ["", "1BAD", "BAD-NAME", "A=B", "É", "A\n", "TURNHOST_X", "turnHost_x", "TURNHOST_"] {
            assert_eq!(one(name, "v").unwrap_err().code, ErrorCode::InvalidInput, "{name:?}");
        }
        assert!(one("A", "a=b \t'\"$(x)").is_ok() && one("A", &"v".repeat(8192)).is_ok());
        for value in ["\0", "a\nb", "\r", "\x1b", "\x7f", "\u{85}"] {
            assert_eq!(one("A", value).unwrap_err().code, ErrorCode::InvalidInput, "{value:?}");
        }
        assert_eq!(one(&"N".repeat(257), "").unwrap_err().code, ErrorCode::LimitExceeded);
        assert_eq!(one("A", &"v".repeat(8193)).unwrap_err().code, ErrorCode::LimitExceeded);
        assert!(serde_json::from_str::<Environment>(r#"{"turnhost_x":""}"#).is_err());
        assert_eq!(format!("{:?}", one("A", "hidden").unwrap()), r#"{"A"}"#);
    }

    #[test]
    fn later_layers_win_and_limits_apply_to_the_whole() {
        let merged = Environment::merge(&[&one("A", "1").unwrap(), &one("A", "2").unwrap()]).unwrap();
        assert_eq!(merged, one("A", "2").unwrap());
        for (count, size) in [(65, 1), (16, 8192)] {
            let [a, b] = ["A", "B"].map(|prefix| {
                Environment::new((0..count).map(|n| (format!("{prefix}{n}"), "v".repeat(size)))).unwrap()
            });
            assert!(Environment::merge(&[&a, &a]).is_ok());
            assert_eq!(Environment::merge(&[&a, &b]).unwrap_err().code, ErrorCode::LimitExceeded);
        }
    }
}
