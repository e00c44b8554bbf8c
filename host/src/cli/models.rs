//! `models`.

use turnhost::{Error, Host, ListedModel};

use super::output::{Console, table, yes_or_no};

pub fn list(host: &Host, provider: Option<&str>, console: &Console) -> Result<(), Error> {
    let models = host.models(provider)?;
    if console.json {
        return models.iter().try_for_each(|model| console.object(model));
    }
    if models.is_empty() {
        console.note(
            "the catalogue has no models of this provider; describe one in [models.\"PROVIDER/MODEL\"]",
        );
        return Ok(());
    }
    let heading = ["MODEL", "WINDOW", "COMPACTS AT", "OUTPUT CAP", "$ IN", "$ CACHED", "$ OUT", "IMAGES"];
    let rows = [heading.map(String::from).to_vec()].into_iter().chain(models.into_iter().map(row));
    console.line(&table(&rows.collect::<Vec<_>>()))?;
    console
        .note(&format!("Prices are for a million tokens. The catalogue is of {}.", Host::catalogue_credit()));
    Ok(())
}

fn row(model: ListedModel) -> Vec<String> {
    let price = |price: Option<f64>| price.map_or("-".to_owned(), |price| price.to_string());
    vec![
        model.model,
        model.context_tokens.to_string(),
        model.compacts_at.to_string(),
        model.output_tokens.map_or("-".to_owned(), |cap| cap.to_string()),
        price(model.prices.map(|prices| prices.input)),
        price(model.prices.and_then(|prices| prices.cached)),
        price(model.prices.map(|prices| prices.output)),
        yes_or_no(model.images),
    ]
}
