//! The sessions that a client has open, and its requests about them.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio_util::sync::CancellationToken;
use turnhost::{Error, ErrorCode, Host, HostBuilder, Turn};
use turnhost_protocols::acp::{
    Client,
    schema::{
        LoadSessionRequest, LoadSessionResponse, McpServer, NewSessionRequest, NewSessionResponse,
        PromptRequest, SessionId, SetSessionConfigOptionRequest, SetSessionConfigOptionResponse,
    },
};

use super::{
    SessionClient, content, invalid, mcp,
    prompt::Prompt,
    session::{MODEL_OPTION, Session},
    updates::Updates,
};

pub struct Server {
    host: Host,
    /// Builds that host again, for a session that brings MCP servers of its own.
    builder: HostBuilder,
    /// The options of every turn.
    template: Turn,
    pub(super) stop: CancellationToken,
    sessions: Mutex<HashMap<SessionId, Arc<Session>>>,
}

impl Server {
    pub fn new(host: Host, builder: HostBuilder, template: Turn, stop: CancellationToken) -> Self {
        Self { host, builder, template, stop, sessions: Mutex::default() }
    }

    pub(super) async fn open(&self, request: NewSessionRequest) -> Result<NewSessionResponse, Error> {
        let host = self.host_for(&request.cwd, request.mcp_servers)?;
        let sandbox = host.create_sandbox(Some(&request.cwd), &[]).await?;
        let id = SessionId::new(sandbox.to_string());
        let session = Session::new(host, sandbox, request.cwd);
        let response = NewSessionResponse::new(id.clone()).config_options(session.options());
        self.sessions().insert(id, Arc::new(session));
        Ok(response)
    }

    /// Replays the conversation to the client, as the protocol demands, before it answers.
    pub(super) async fn load(
        &self,
        request: LoadSessionRequest,
        connection: Client,
    ) -> Result<LoadSessionResponse, Error> {
        let id = request.session_id;
        let _idle = self.session(&id).ok().map(|open| open.claim(&self.stop)).transpose()?;
        let host = self.host_for(&request.cwd, request.mcp_servers)?;
        let session = Session::new(host, id.0.parse().map_err(|_| unknown_session(&id))?, request.cwd);
        let runs = session.runs(u32::MAX).await?;
        // A session that has had no prompt exists only as a sandbox.
        if runs.is_empty() {
            let found = self.host.find_sandbox(&id.0).await;
            found.map_err(
                |error| if error.code == ErrorCode::NotFound { unknown_session(&id) } else { error },
            )?;
        }

        let client = SessionClient { connection, session: id.clone() };
        for summary in runs.iter().rev() {
            let mut events = self.host.events(summary.run, 0);
            let mut updates = Updates::new(&summary.info.workspace);
            while let Some(event) = events.next().await.transpose()? {
                client.send_updates(updates.replayed(&event.kind));
            }
        }
        // With no model in the settings, the thread keeps its last one.
        if let Some(last) = runs.first().filter(|_| session.host.model_info(None).is_err()) {
            let _ = session.choose_model(&last.info.model);
        }
        let response = LoadSessionResponse::new().config_options(session.options());
        self.sessions().insert(id, Arc::new(session));
        Ok(response)
    }

    pub(super) fn choose_model(
        &self,
        request: &SetSessionConfigOptionRequest,
    ) -> Result<SetSessionConfigOptionResponse, Error> {
        let session = self.session(&request.session_id)?;
        let name = request.value.as_value_id().filter(|_| &*request.config_id.0 == MODEL_OPTION);
        session.choose_model(
            &name.ok_or_else(|| invalid("the only option is `model`, which takes PROVIDER/MODEL"))?.0,
        )?;
        Ok(SetSessionConfigOptionResponse::new(session.options()))
    }

    /// Claims the session synchronously, so that a cancel which directly follows the prompt finds it.
    pub(super) fn accept(&self, request: PromptRequest, connection: Client) -> Result<Prompt, Error> {
        let session = self.session(&request.session_id)?;
        let turn = content::add_to_turn(self.template.clone().attended(), request.prompt)?;
        let claim = session.claim(&self.stop)?;
        Ok(Prompt { session, claim, client: SessionClient { connection, session: request.session_id }, turn })
    }

    pub(super) fn cancel_turn(&self, id: &SessionId) {
        if let Ok(session) = self.session(id) {
            session.cancel();
        }
    }

    /// Cancels every turn, and waits until their tools are dead.
    pub(super) async fn shut_down(&self) {
        self.stop.cancel();
        let sessions: Vec<_> = self.sessions().values().cloned().collect();
        for session in sessions {
            session.wait_until_idle().await;
        }
    }

    fn host_for(&self, folder: &Path, servers: Vec<McpServer>) -> Result<Host, Error> {
        if !folder.is_absolute() {
            return Err(invalid(format!("cwd is {folder:?}; give an absolute path")));
        }
        if servers.is_empty() {
            Ok(self.host.clone())
        } else {
            mcp::add(self.builder.clone(), servers)?.build()
        }
    }

    fn session(&self, id: &SessionId) -> Result<Arc<Session>, Error> {
        self.sessions().get(id).cloned().ok_or_else(|| {
            let message =
                format!("the session {:.64?} is not open; call session/new or session/load first", id.0);
            Error::new(ErrorCode::NotFound, message)
        })
    }

    fn sessions(&self) -> MutexGuard<'_, HashMap<SessionId, Arc<Session>>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unknown_session(id: &SessionId) -> Error {
    let message = format!(
        "this profile has no session {:.64?}; it may have been removed for its age. Begin a new one",
        id.0
    );
    Error::new(ErrorCode::NotFound, message)
}
