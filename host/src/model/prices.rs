//! What tokens cost.

use serde::{Deserialize, Serialize};
use turnhost_contracts::Usage;

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Prices {
    /// For input.
    pub input: f64,
    /// For output.
    pub output: f64,
    /// For input that is read from the cache, if that differs.
    pub cached: Option<f64>,
    /// For input that is written to the cache, if that differs.
    pub cache_write: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) above: Option<LongPrices>,
}

/// The prices of all of a request that has more than `tokens` of input.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LongPrices {
    pub(super) tokens: u64,
    pub(super) input: f64,
    pub(super) output: f64,
    pub(super) cached: Option<f64>,
    pub(super) cache_write: Option<f64>,
}

impl From<LongPrices> for Prices {
    fn from(LongPrices { input, output, cached, cache_write, .. }: LongPrices) -> Self {
        Self { input, output, cached, cache_write, above: None }
    }
}

impl Prices {
    /// Prices with no discount for cached input.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cached: None, cache_write: None, above: None }
    }

    /// The cost of `usage`, of whose input `cache_written` tokens went into the cache.
    pub(crate) fn cost(&self, usage: &Usage, cache_written: u64) -> Option<f64> {
        let input = usage.input_tokens?;
        let prices = self.above.filter(|long| input > long.tokens).map_or(*self, Self::from);
        let cached = usage.cached_tokens.unwrap_or(0);
        let plain = input.saturating_sub(cached).saturating_sub(cache_written);
        let micro_dollars = plain as f64 * prices.input
            + cached as f64 * prices.cached.unwrap_or(prices.input)
            + cache_written as f64 * prices.cache_write.unwrap_or(prices.input)
            + usage.output_tokens? as f64 * prices.output;
        Some(micro_dollars / 1e6)
    }

    pub(super) fn are_valid(&self) -> bool {
        let mut prices = [self.input, self.output].into_iter().chain(self.cached).chain(self.cache_write);
        prices.all(|price| price.is_finite() && price >= 0.0)
            && self.above.is_none_or(|long| Self::from(long).are_valid())
    }
}
