//! What a verifier leaves in `/logs/verifier`.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::bench::{
    stats::mean,
    trial::{Criteria, in_range},
};

/// Prints the name of the file that counts, and then its content.
pub(super) const PRINT: &str = "cd /logs/verifier 2>/dev/null || exit 0
for file in reward.json reward.txt; do
    if [ -f $file ]; then echo $file; exec head -c 60000 $file; fi
done";

/// The score, and all rewards by name. The score is the one named `reward`, or else their mean.
pub(super) fn parse(printed: &str) -> Result<(f64, Criteria), String> {
    let (file, content) = printed
        .split_once('\n')
        .ok_or("the verifier wrote neither reward.txt nor reward.json in /logs/verifier")?;
    let wrong = || format!("the verifier's {file} holds no reward, but {:.200?}", content.trim());
    let rewards: Criteria = if file == "reward.txt" {
        [("reward".to_owned(), content.trim().parse().map_err(|_| wrong())?)].into()
    } else {
        let values: BTreeMap<String, Value> = serde_json::from_str(content).map_err(|_| wrong())?;
        let number =
            |(name, value): (_, Value)| Some((name, value.as_f64().or(value.as_bool().map(f64::from))?));
        values.into_iter().map(number).collect::<Option<_>>().ok_or_else(wrong)?
    };
    let score = rewards.get("reward").copied().or(mean(rewards.values().copied())).ok_or_else(wrong)?;
    let score =
        in_range(score).ok_or(format!("the verifier gave the reward {score}, which is not from 0 to 1"))?;
    Ok((score, rewards))
}
