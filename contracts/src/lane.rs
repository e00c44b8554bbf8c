//! How workers and tools are confined.

named_enum! {
    /// What a worker may learn. It is the operator's grant, never the worker's claim.
    #[non_exhaustive]
    Visibility {
        /// References and metadata only.
        Blind = "blind",
        /// May read content and write notes.
        Resolved = "resolved",
    }
}

named_enum! {
    /// Where a worker runs.
    #[non_exhaustive]
    Isolation {
        /// In a WebAssembly instance inside the host.
        Wasm = "wasm",
        /// In a confined child process.
        Process = "process",
        /// Inside the host, unconfined.
        None = "none",
        /// In a container of its own, with no network.
        Container = "container",
        /// In the run's own sandbox. Only an agent program runs there.
        Sandbox = "sandbox",
    } else Unrecognized
}

named_enum! {
    /// How strongly tools are confined.
    #[non_exhaustive]
    SandboxLevel {
        /// Landlock and seccomp inside user, PID, mount and network namespaces.
        Full = "full",
        /// Landlock and seccomp alone, with no network of any kind.
        Reduced = "reduced",
        /// Not confined by turnhost: commands have the host's own rights.
        None = "none",
        /// In a container with no network, whose engine is the confinement.
        Container = "container",
        /// On another machine, or in a place that the operator's own driver makes. The driver decides the confinement.
        External = "external",
    } else Unrecognized
}

named_enum! {
    /// What the operator lets a loop do beyond choosing among stored messages.
    #[non_exhaustive]
    Grant {
        /// Write the model's requests.
        Prompts = "prompts",
        /// Have tools, and an answer, of its own.
        Tools = "tools",
        /// Propose calls that no model made.
        Calls = "calls",
    } else Unrecognized
}
