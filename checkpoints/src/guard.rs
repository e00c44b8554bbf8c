//! JSON with a checksum, for what is stored outside the chain and still decides what a run does.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::Hash;

#[derive(Serialize, Deserialize)]
struct Guarded<'a> {
    sum: &'a str,
    #[serde(borrow)]
    value: &'a RawValue,
}

fn sum(value: &RawValue) -> String {
    hex::encode(&Hash::of(&[], value.get()).0[..8])
}

/// `value` as text in which [`unguard`] notices any damage.
pub fn guard(value: &impl Serialize) -> String {
    let value =
        serde_json::value::to_raw_value(value).expect("keys are text, and paths are checked to be UTF-8");
    serde_json::to_string(&Guarded { sum: &sum(&value), value: &value }).expect("it has only text keys")
}

/// The value that [`guard`] was given, unless `text` is damaged.
pub fn unguard<T: DeserializeOwned>(text: &str) -> Option<T> {
    let guarded =
        serde_json::from_str::<Guarded<'_>>(text).ok().filter(|found| found.sum == sum(found.value))?;
    serde_json::from_str(guarded.value.get()).ok()
}
