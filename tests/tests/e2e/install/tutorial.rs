//! Follows docs/tutorial.md: saves its files, runs its commands, and looks for the output that it shows.

use std::{collections::VecDeque, process::Command};

use opgate_tests::{Mongo, Output, Process, Search, free_port, output, programs, repository, unique, until};
use tempfile::TempDir;

struct Tutorial {
    /// The language and text of each code block that is still to be followed.
    blocks: VecDeque<(String, String)>,
    directory: TempDir,
    address: String,
}

impl Tutorial {
    /// Reads the numbered steps, and puts this test's servers, ports and database in place of the page's.
    fn open(mongo: &Mongo) -> Self {
        let page = std::fs::read_to_string(repository().join("docs/tutorial.md")).unwrap();
        let steps = page.split_once("\n## 1. ").unwrap().1;
        let steps = steps.replace("shop", &unique("test")).replace("9000", &free_port().to_string());
        let steps = steps.replace("localhost:27017", mongo.host(0));
        let steps = steps.replace("http://localhost:9200", Search::shared().url());
        let blocks = steps.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
        let blocks = blocks.map(|(language, text)| (language.to_owned(), text.to_owned())).collect();

        let directory = tempfile::tempdir().unwrap();
        // conda-forge has no mongosh, and 5.0 is the last release with the shell before it.
        let mongosh = programs::conda("mongodb", "5.0").join("bin/mongo");
        for (name, program) in [("mongosh", mongosh), ("opgate", programs::binary("opgate"))] {
            std::os::unix::fs::symlink(program, directory.path().join(name)).unwrap();
        }
        Self { blocks, directory, address: format!("127.0.0.1:{}", free_port()) }
    }

    fn next_block(&mut self, language: &str) -> String {
        let (found, text) = self.blocks.pop_front().expect("another block");
        assert_eq!(found, language, "the page has changed at:\n{text}");
        text
    }

    /// Saves the next block under the name in its first line.
    fn save(&mut self, language: &str) {
        let text = self.next_block(language);
        let name = text.lines().next().unwrap().strip_prefix("# ").unwrap();
        std::fs::write(self.directory.path().join(name), &text).unwrap();
    }

    fn shell(&self, commands: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-eu", "-c", commands]).current_dir(&self.directory);
        shell.env("PATH", format!("{}:{}", self.directory.path().display(), std::env::var("PATH").unwrap()));
        shell.env("OPGATE_LISTEN", &self.address).env("OPGATE_SERVER", &self.address);
        shell.envs([("NO_COLOR", "1"), ("AWS_EC2_METADATA_DISABLED", "true"), ("no_proxy", "localhost,127.0.0.1")]);
        shell
    }

    /// Runs the next block. Every command must succeed.
    async fn run(&mut self) -> String {
        let commands = self.next_block("sh");
        output(self.shell(&commands)).await.success().stdout
    }

    /// Starts the next block, which is one command that keeps running.
    fn start(&mut self) -> Process {
        let command = self.next_block("sh");
        Process::spawn(command.trim(), self.shell(&format!("exec {command}")))
    }

    /// Repeats a block that the page tells the reader to repeat, until it succeeds and prints `expected`.
    async fn repeat(&self, commands: &str, expected: &str) {
        let is_expected = |printed: Output| printed.code == 0 && printed.stdout.contains(expected);
        until(&format!("`{expected}` from {commands}"), async || is_expected(output(self.shell(commands)).await)).await;
    }

    /// The next block, which shows output.
    fn shown(&mut self) -> String {
        self.next_block("text").trim().to_owned()
    }

    async fn run_and_compare(&mut self) {
        let (printed, shown) = (self.run().await, self.shown());
        assert!(printed.contains(&shown), "the page shows:\n{shown}\nbut the output is:\n{printed}");
    }

    async fn search(&mut self) {
        let (commands, shown) = (self.next_block("sh"), self.shown());
        self.repeat(&commands, &shown).await;
    }
}

#[tokio::test]
async fn the_tutorial_works_as_written() {
    let mongo = Mongo::private().start().await;
    let mut page = Tutorial::open(&mongo);

    // Steps 1 to 3: the data, the webhook and Opgate.
    page.run().await;
    page.save("python");
    let webhook = page.start();
    webhook.wait_for_log("listening").await;
    page.save("yaml");
    page.run().await;
    let opgate = page.start();
    let status = page.next_block("sh");
    page.repeat(&status, "running").await;

    // Step 4: one order is paid, and the other is explained.
    page.run().await;
    webhook.wait_for_log(&page.shown()).await;
    page.run_and_compare().await;

    // Step 5: an outage and a restart.
    drop(webhook);
    page.run().await;
    let status = page.next_block("sh");
    page.repeat(&status, "failing").await;
    opgate.signal(rustix::process::Signal::INT);
    assert!(opgate.exited().await.success());
    let (webhook, opgate) = (page.start(), page.start());
    webhook.wait_for_log(&page.shown()).await;
    // A reader takes longer to reach the next step than Opgate takes to start.
    page.repeat("opgate status --check", "running").await;

    // Steps 6 and 7: the index is filled, follows a change, and is repaired.
    page.run().await;
    page.search().await;
    page.run().await;
    page.search().await;
    page.run_and_compare().await;

    assert!(page.blocks.is_empty(), "these blocks were not followed: {:?}", page.blocks);
    assert!(opgate.stop().await.success());
}
