//! Token counts and cost.

use serde::{Deserialize, Serialize};

/// What model calls consumed. What is not known is `None`, never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens sent, including the cached ones.
    pub input_tokens: Option<u64>,
    /// Tokens that the provider read from its cache.
    pub cached_tokens: Option<u64>,
    /// Tokens generated, including reasoning.
    pub output_tokens: Option<u64>,
    /// The cost in US dollars.
    pub cost_usd: Option<f64>,
}

impl Usage {
    /// Usage with these counts, and with nothing known of the cache or the cost.
    pub fn tokens(input: u64, output: u64) -> Self {
        Self { input_tokens: Some(input), output_tokens: Some(output), ..Self::default() }
    }

    /// The usage of both together.
    ///
    /// A sum with an unknown term is unknown. Cached tokens are the exception, because many providers
    /// mention them only when there are some.
    pub fn plus(self, other: Self) -> Self {
        let both = |a: Option<u64>, b: Option<u64>| Some(a?.saturating_add(b?));
        Self {
            input_tokens: both(self.input_tokens, other.input_tokens),
            cached_tokens: both(self.cached_tokens, other.cached_tokens)
                .or(self.cached_tokens)
                .or(other.cached_tokens),
            output_tokens: both(self.output_tokens, other.output_tokens),
            cost_usd: self.cost_usd.zip(other.cost_usd).map(|(a, b)| a + b),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_with_an_unknown_term_is_unknown() {
        let cached = Usage { cached_tokens: Some(4), ..Usage::tokens(10, 2) };
        assert_eq!(
            cached.plus(Usage::tokens(5, 1)),
            Usage { cached_tokens: Some(4), ..Usage::tokens(15, 3) }
        );
        assert_eq!(cached.plus(Usage::default()), Usage { cached_tokens: Some(4), ..Usage::default() });
    }
}
