//! `driver list` and `check`.

use turnhost::{Error, Host};

use super::{
    args::DriverCommand,
    conformance::Report,
    output::{Console, table, yes_or_no},
};

pub async fn dispatch(host: &Host, command: DriverCommand, console: &Console) -> Result<u8, Error> {
    match command {
        DriverCommand::List if console.json => {
            host.drivers().iter().try_for_each(|info| console.object(info))?
        }
        DriverCommand::List => {
            let mut rows =
                vec![["DRIVER", "KIND", "IMAGE", "INSTALLED", "SELECTED"].map(String::from).to_vec()];
            rows.extend(host.drivers().into_iter().map(|info| {
                let image = info.image.unwrap_or_else(|| "-".to_owned());
                vec![info.driver, info.kind, image, yes_or_no(info.installed), yes_or_no(info.selected)]
            }));
            console.line(&table(&rows))?;
        }
        DriverCommand::Check { name, image } => {
            let mut report = Report::new(console);
            let results = host.check_driver(&name, image.as_deref(), |result| report.print(result)).await?;
            return report.finish(&results);
        }
    }
    Ok(0)
}
