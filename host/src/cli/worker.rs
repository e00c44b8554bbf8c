//! `worker list`, `install` and `check`.

use turnhost::{Error, Host, WorkerCheck};

use super::{
    args::WorkerCommand,
    conformance::Report,
    output::{Console, table, yes_or_no},
};

pub async fn dispatch(host: &Host, command: WorkerCommand, console: &Console) -> Result<u8, Error> {
    match command {
        WorkerCommand::List if console.json => {
            host.lanes().iter().try_for_each(|info| console.object(info))?
        }
        WorkerCommand::List => {
            let mut rows = vec![["LANE", "VISIBILITY", "INSTALLED", "SELECTED"].map(String::from).to_vec()];
            let lanes = host.lanes().into_iter();
            rows.extend(lanes.map(|info| {
                vec![
                    info.lane,
                    info.visibility.to_string(),
                    yes_or_no(info.installed),
                    yes_or_no(info.selected),
                ]
            }));
            console.line(&table(&rows))?;
        }
        WorkerCommand::Install { lane } => {
            let info = host.install_worker(&lane).await?;
            console.report(&info, || format!("{} is installed", info.lane))?;
        }
        WorkerCommand::Check { lane, only } => {
            let mut report = Report::new(console);
            report.is_whole_suite = only.is_empty();
            let options = only.into_iter().fold(WorkerCheck::default(), WorkerCheck::only);
            let results = host.check_worker_with(&lane, options, |result| report.print(result)).await?;
            return report.finish(&results);
        }
    }
    Ok(0)
}
