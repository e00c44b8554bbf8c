//! A dated table of facts about hosted models. `update.py` makes it afresh.

use super::{
    prices::{LongPrices, Prices},
    profile::{is_claude, is_openai_reasoner},
};

const TABLE: &str = include_str!("models.tsv");

/// What the catalogue knows of one model.
#[derive(Clone, Copy, Debug)]
pub(super) struct Facts {
    pub(super) context_tokens: u64,
    pub(super) output_tokens: u64,
    pub(super) prices: Option<Prices>,
    traits: &'static str,
    efforts: &'static str,
}

/// Something that holds for some models only.
#[derive(Clone, Copy)]
pub(super) enum Trait {
    Images,
    NoReasoning,
    NoTemperature,
    /// Claude takes a budget of tokens for thinking.
    Budget,
    /// Claude takes an effort, and decides how long to think.
    Adaptive,
    ThinksByDefault,
    AlwaysThinks,
}

impl Facts {
    pub(super) fn has(&self, wanted: Trait) -> bool {
        let name = match wanted {
            Trait::Images => "images",
            Trait::NoReasoning => "no-reasoning",
            Trait::NoTemperature => "no-temperature",
            Trait::Budget => "budget",
            Trait::Adaptive => "adaptive",
            Trait::ThinksByDefault => "thinks-by-default",
            Trait::AlwaysThinks => "always-thinks",
        };
        self.traits.split(',').any(|own| own == name)
    }

    /// The reasoning efforts that it takes, from the lowest. There are none if they are not known.
    pub(super) fn efforts(&self) -> impl Iterator<Item = &'static str> {
        self.efforts.split(',').filter(|effort| *effort != "-")
    }

    /// Fills in how `model` reasons, where its row does not say.
    pub(super) fn with_reasoning_of(self, model: &str) -> Self {
        let is_known = |facts: &Self| {
            [Trait::Budget, Trait::Adaptive, Trait::NoReasoning].into_iter().any(|it| facts.has(it))
                || facts.efforts().next().is_some()
        };
        if is_known(&self) {
            return self;
        }
        if is_openai_reasoner(model) && !model.starts_with("gpt-5-chat") {
            // It always reasons. How high it goes is left for the provider to judge.
            return Self { efforts: "low,medium,high,xhigh,max", ..self };
        }
        if !is_claude(model) || model.ends_with("-latest") {
            return self;
        }
        if let Some(Self { traits, efforts, .. }) = find_claude(model).filter(is_known) {
            return Self { traits, efforts, ..self };
        }
        // Anthropic no longer lists it, so it is older than adaptive thinking. Thinking came with 3.7.
        let thinks = !model.contains("claude-3") || model.replace('.', "-").contains("claude-3-7");
        let traits = match (thinks, self.has(Trait::Images)) {
            (true, _) => "budget,images",
            (false, true) => "images,no-reasoning",
            (false, false) => "no-reasoning",
        };
        Self { traits, ..self }
    }

    fn parse(columns: &'static str) -> Option<Self> {
        let [window, output, prices, above, traits, efforts] =
            Vec::from_iter(columns.split('\t')).try_into().ok()?;
        let above = above.split_once(':').and_then(|(tokens, prices)| {
            let Prices { input, output, cached, cache_write, .. } = parse_prices(prices)?;
            Some(LongPrices { tokens: tokens.parse().ok()?, input, output, cached, cache_write })
        });
        Some(Self {
            context_tokens: window.parse().ok()?,
            output_tokens: output.parse().ok()?,
            prices: parse_prices(prices).map(|prices| Prices { above, ..prices }),
            traits,
            efforts,
        })
    }
}

fn parse_prices(column: &str) -> Option<Prices> {
    let mut numbers = column.split('/').map(|number| number.parse().ok());
    let prices = Prices::new(numbers.next()??, numbers.next()??);
    Some(Prices { cached: numbers.next()?, cache_write: numbers.next()?, ..prices })
}

/// Its date and its sources.
pub(crate) fn credit() -> &'static str {
    TABLE.lines().next().unwrap_or_default().trim_start_matches("# ")
}

/// Each model's provider and name.
pub(super) fn models() -> impl Iterator<Item = (&'static str, &'static str)> {
    let rows = TABLE.lines().filter(|line| !line.starts_with('#'));
    rows.filter_map(|row| row.split_once('\t')?.0.split_once('/'))
}

/// The facts of this model, or else of the one that it is a snapshot or a variant of.
pub(super) fn find(provider: &str, model: &str) -> Option<Facts> {
    let exact = |model: &str| {
        let key = format!("\n{provider}/{model}\t");
        let start = memchr::memmem::find(TABLE.as_bytes(), key.as_bytes())? + key.len();
        Facts::parse(TABLE[start..].lines().next()?)
    };
    let bare = ["models/", "google/"].iter().find_map(|prefix| model.strip_prefix(prefix)).unwrap_or(model);
    [model, without_variant(model), bare, without_variant(bare)].into_iter().find_map(exact)
}

/// The limits of a Claude model under any platform's or gateway's name for it. Their prices are their own.
pub(super) fn find_claude(model: &str) -> Option<Facts> {
    let name = without_variant(&model[model.find("claude-")?..]).replace('.', "-");
    let facts = find("anthropic", name.strip_suffix("-v1").unwrap_or(&name))?;
    Some(Facts { prices: None, ..facts })
}

/// Takes off `@default`, `:nitro`, `-20260205`, `-2026-02-05` and the like.
fn without_variant(model: &str) -> &str {
    let model = model.split(['@', ':']).next().unwrap_or(model);
    let is_date = |date: &str| {
        let digits = date.bytes().filter(u8::is_ascii_digit).count();
        digits == 8 && digits + date.matches('-').count() == date.len()
    };
    model.rsplit_once("-20").filter(|(_, rest)| is_date(&format!("20{rest}"))).map_or(model, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_and_is_sane() {
        assert_eq!(models().count(), TABLE.lines().filter(|line| !line.starts_with('#')).count());
        for (provider, model) in models() {
            let facts = find(provider, model).unwrap_or_else(|| panic!("{provider}/{model}"));
            assert!((1..=facts.context_tokens).contains(&facts.output_tokens), "{provider}/{model}");
            assert!(facts.prices.is_none_or(|prices| prices.are_valid()), "{provider}/{model}");
        }
    }

    #[test]
    fn a_snapshot_or_a_variant_has_the_facts_of_its_model_and_a_longer_name_does_not() {
        let price = |provider, model| Some(find(provider, model)?.prices?.input);
        for (provider, model, known) in [
            ("anthropic", "claude-sonnet-4-6-20990101", "claude-sonnet-4-6"),
            ("openai", "gpt-4.1-2099-01-01", "gpt-4.1"),
            ("gemini", "models/gemini-2.5-flash", "gemini-2.5-flash"),
            ("vertex", "claude-opus-5@default", "claude-opus-5"),
            ("openrouter", "anthropic/claude-haiku-4.5:nitro", "anthropic/claude-haiku-4.5"),
        ] {
            assert_eq!(price(provider, model), Some(price(provider, known).unwrap()), "{model}");
        }
        assert_eq!(
            [price("openai", "gpt-4.1-huge"), price("openai", "gpt"), price("x", "gpt-4.1")],
            [None; 3]
        );
        let through_gateway = find_claude("eu.anthropic.claude-haiku-4-5-20251001-v1:0").unwrap();
        assert!(through_gateway.has(Trait::Budget) && through_gateway.prices.is_none());
    }
}
