//! The user's and the machine's settings come along, and their secrets do not.

use super::*;

#[test]
fn harmless_settings_are_copied_and_no_credential_is() {
    let prepare = r#"
        put ~/corp.pem '-----BEGIN CERTIFICATE-----'; put ~/client.pem '-----BEGIN CERTIFICATE-----' 'PRIVATE KEY planted'
        printf '\357\273\277@corp:registry=https://npm.test/\r\n' > ~/.npmrc
        printf '%s\n' '; planted' 'cafile=~/corp.pem' '//npm.test/:_authToken=planted' '_auth=planted' 'email=planted' \
            'proxy=http://planted.test' >> ~/.npmrc
        put ~/.pip/pip.conf '[global]' 'timeout = 1' 'retries = 2'
        put ~/.config/pip/pip.conf '[global]' 'timeout = 7' "cert = $HOME/client.pem" 'extra-index-url =' \
            '    https://me:planted@one.test/simple' '    https://two.test/simple' 'index-url = https://a.test/?sig=planted'
        put ~/.cargo/config.toml '[registries.corp]' 'index = "sparse+https://cargo.test/"' 'token = "planted"' \
            '[build]' 'jobs = 3' 'target-dir = "/planted"' 'rustc-wrapper = "planted"' '[env]' 'A = "planted"' \
            '[source.crates-io]' 'replace-with = "planted"' '[source.planted]' 'directory = "/vendor"' \
            '[source."git+https://me:planted@git.test/x"]' 'branch = "main"'
        put ~/.m2/settings.xml '<settings><!-- planted --><localRepository>/planted</localRepository><profiles><profile>' \
            '<properties><a>planted</a></properties><repositories><repository><url>https://maven.test/a&amp;b</url>' \
            '</repository></repositories></profile></profiles></settings>'
        put ~/.config/uv/uv.toml 'not planted TOML'
        put ~/private 'goproxy=planted'; mkdir ~/.config/go; ln -s ~/private env; ln -s $PWD/env ~/.config/go"#;
    for level in LEVELS {
        let world = user_world(level, "/usr/bin")
            .env("UV_INDEX_URL", "https://planted@uv.test/")
            .env("TZ", "Asia/Tokyo");
        let (corp, client) = (world.path("corp.pem"), world.path("client.pem"));
        let world = world
            .env("NODE_EXTRA_CA_CERTS", corp)
            .env("CURL_CA_BUNDLE", client)
            .env("GOFLAGS", "-token=planted");
        outside(&world, prepare);
        let script =
            "env; grep -rh '' ~; head -1 $NODE_EXTRA_CA_CERTS $(sed -n 's/^cafile=//p' ~/.npmrc) > /dev/null";
        let seen = inside(&world, script).exits(0).stdout;
        let expected = [
            "@corp:registry=https://npm.test/\n",
            "extra-index-url=https://one.test/simple https://two.test/simple\n",
            "retries=2\ntimeout=7\n",
            "index = \"sparse+https://cargo.test/\"",
            "jobs = 3",
            "<url>https://maven.test/a&amp;b</url>",
            "UV_INDEX_URL=https://uv.test/\n",
            "TZ=Asia/Tokyo\n",
        ];
        expected.iter().for_each(|setting| assert_has(&seen, setting));
        assert!(!seen.contains(PLANTED), "{seen}");
        assert_closed(&world, ".npmrc .config/pip/pip.conf .cargo/config.toml .m2/settings.xml client.pem");
        if level == "reduced" {
            // Cargo finds that file above the workspace, and stops.
            assert_has(&warnings(&world), ".cargo/config.toml may hold a secret");
        }
    }
}

#[test]
#[ignore = "needs TEST_TOOLCHAINS, which tests/run sets"]
fn a_programs_folder_in_etc_is_open_and_the_secrets_in_it_are_not() {
    let prepare = r#"
        cp -r /etc/maven ~/etc; cd ~/etc; put open 'colour = red'; put closed planted; chmod 600 closed
        put comment '# password = planted'; put deploy.key planted; put ~/private planted; ln -s ~/private link
        put settings.xml '<settings><servers><server><id>a</id><password>planted</password></server></servers><mirrors>' \
            '<mirror><id>corp</id><mirrorOf>*</mirrorOf><url>https://corp.test</url></mirror></mirrors></settings>'"#;
    for level in LEVELS {
        let world = user_world(level, "/usr/bin");
        outside(&world, prepare);
        // Only this process and its children see the test's folder in the place of the machine's.
        let read = |script: &str| {
            let sandbox = "$($0 sandbox create --workspace .)";
            let mut unshare = world.program("unshare");
            unshare.args(["--map-root-user", "--mount", "sh", "-ec"]);
            unshare.arg(format!("mount --bind ~/etc /etc/maven; $0 sandbox exec {sandbox} -- sh -c \"$1\""));
            unshare.args([env!("CARGO_BIN_EXE_turnhost"), script]);
            Live::start(unshare).finish().stdout
        };
        let seen = read(
            "cd /etc/maven; cat open closed comment deploy.key link settings.xml; mvn --offline a:b:1:c",
        );
        assert!(seen.starts_with("colour = red\n") && !seen.contains(PLANTED), "{seen}");
        assert_has(&seen, "corp (https://corp.test)");
        // A verdict does not outlast a change.
        outside(&world, "put ~/etc/open 'token = planted'");
        assert_eq!(read("cat /etc/maven/open; echo ended"), "ended\n");
        let script = "for name in shadow environment apt/apt.conf.d/* ssh/sshd_config pip.conf npmrc; do cat /etc/$name; done";
        assert_eq!(inside(&world, &format!("set +e; {script}")).stdout, "");
    }
}

#[test]
fn the_full_levels_account_has_the_sandboxs_home() {
    let world = user_world("full", "/usr/bin");
    inside(&world, r#"test "$(getent passwd $(id -u) | cut -d: -f6)" = "$HOME"; ! echo >> /etc/passwd"#)
        .exits(0);
}
