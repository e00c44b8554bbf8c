//! `worker list`, `install` and `check`.

use turnhost::{CheckResult, Error, Host};

use super::{
    FAILED,
    args::WorkerCommand,
    output::{Console, table},
};

pub async fn dispatch(host: &Host, command: WorkerCommand, console: &Console) -> Result<u8, Error> {
    match command {
        WorkerCommand::List if console.json => {
            host.lanes().iter().try_for_each(|info| console.object(info))?
        }
        WorkerCommand::List => {
            let mark = |yes| String::from(if yes { "yes" } else { "no" });
            let mut rows = vec![["LANE", "VISIBILITY", "INSTALLED", "SELECTED"].map(String::from).to_vec()];
            let lanes = host.lanes().into_iter();
            rows.extend(lanes.map(|info| {
                vec![info.lane, info.visibility.to_string(), mark(info.installed), mark(info.selected)]
            }));
            console.line(&table(&rows))?;
        }
        WorkerCommand::Install { lane } => {
            let info = host.install_worker(&lane).await?;
            console.report(&info, || format!("{} is installed", info.lane))?;
        }
        WorkerCommand::Check { lane } => return check(host, &lane, console).await,
    }
    Ok(0)
}

async fn check(host: &Host, lane: &str, console: &Console) -> Result<u8, Error> {
    let mut delivered = Ok(());
    let report = |result: &CheckResult| {
        if delivered.is_ok() {
            delivered = console.report(result, || describe(result));
        }
    };
    let results = host.check_worker(lane, report).await?;
    delivered?;
    let passed = results.iter().filter(|result| result.passed).count();
    if !console.json {
        console.line(&match passed {
            0 => "The other scenarios are tried once this one passes.".to_owned(),
            _ => format!("{passed} of {} scenarios passed.", results.len()),
        })?;
    }
    Ok(if passed == results.len() { 0 } else { FAILED })
}

fn describe(result: &CheckResult) -> String {
    if result.passed {
        return format!("ok    {}", result.scenario);
    }
    format!("FAIL  {}\n      {}", result.scenario, result.explanation.replace('\n', "\n      "))
}
