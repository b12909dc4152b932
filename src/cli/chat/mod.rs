//! `trainer chat`: talk to an adapter or a model. `load` opens it as it was trained.

mod load;

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgMatches, Command, value_parser};
use signal_hook::consts::SIGINT;

use super::flags::{flag, switch};
use super::{Outcome, Phase, base};
use crate::model::generation::{Ending, Request, Sampler};
use crate::terminal::inert;
use crate::text::{ChatRole, Conversation, Message};
use load::ChatModel;

const CLEAR: &str = "/clear";

pub fn command() -> Command {
    let within = |most: f64| {
        move |text: &str| match text.parse::<f64>() {
            Ok(number) if (0.0..=most).contains(&number) => Ok(number),
            _ => Err(format!("expected a number from 0 to {most}")),
        }
    };
    Command::new("chat")
        .about("Talk to an adapter, or to a merged or fully trained model")
        .args([
            flag("adapter", "DIR", "The adapter (a folder or a Hub name), or a model's folder")
                .required_unless_present("model"),
            flag(
                "prompt",
                "TEXT",
                "Answer this and end; otherwise each line of input is a message",
            )
            .allow_hyphen_values(true),
            switch("no-adapter", "Let the base model answer, to compare"),
            flag("system", "TEXT", "The system message [default: as in training]"),
            flag("template", "NAME", "A chat template's name or file [default: as in training]"),
            flag("enable-thinking", "BOOL", "Whether the model reasons [default: as in training]")
                .value_parser(BoolishValueParser::new())
                .hide_possible_values(true)
                .num_args(0..=1)
                .default_missing_value("true"),
            flag("temperature", "T", "0 always takes the likeliest token")
                .allow_negative_numbers(true)
                .value_parser(within(100.0))
                .default_value("0"),
            flag("top-p", "P", "Sample among the likeliest tokens that add up to this")
                .value_parser(within(1.0))
                .default_value("1"),
            flag("seed", "N", "Seeds the sampling")
                .value_parser(value_parser!(u64))
                .default_value("42"),
            flag("max-new-tokens", "N", "The most tokens in an answer")
                .value_parser(value_parser!(u32).range(1..))
                .default_value("512"),
            flag("context", "N", "The most tokens in the conversation [default: up to 4096]")
                .value_parser(value_parser!(u32).range(2..=1 << 24)),
            flag("device", "KIND", "Where to compute")
                .value_parser(["auto", "cpu", "cuda"])
                .default_value("auto"),
            flag("dtype", "TYPE", "The compute type [default: the device's fastest]")
                .value_parser(["float32", "bf16", "fp16"]),
        ])
        .args(base::flags())
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let mut chat = Chat::new(matches).preparing()?;
    let outcome = match matches.get_one::<String>("prompt") {
        Some(message) => {
            let prompt = chat.prompt_for(message).preparing()?;
            chat.answer(&prompt).running()
        }
        None => chat.converse(),
    };
    // A reader that has seen enough, such as `head`, is no failure.
    let is_closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(failure) if failure.error.downcast_ref().is_some_and(is_closed) => Ok(()),
        other => other,
    }
}

fn defaulted<T: Copy + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> T {
    *matches.get_one(name).expect("the flag has a default")
}

struct Chat {
    loaded: ChatModel,
    sampler: Sampler,
    most_tokens: usize,
    history: Vec<Message>,
    interrupted: Arc<AtomicBool>,
}

impl Chat {
    fn new(matches: &ArgMatches) -> Result<Self> {
        let [temperature, top_p] = ["temperature", "top-p"].map(|name| defaulted(matches, name));
        Ok(Self {
            loaded: ChatModel::load(matches)?,
            sampler: Sampler::new(temperature, top_p, defaulted(matches, "seed")),
            most_tokens: defaulted::<u32>(matches, "max-new-tokens") as usize,
            history: Vec::new(),
            interrupted: Arc::default(),
        })
    }

    fn converse(&mut self) -> Outcome {
        let interactive = io::stdin().is_terminal();
        let waiting = Arc::new(AtomicBool::new(true));
        if interactive {
            signal_hook::flag::register_conditional_default(SIGINT, waiting.clone()).running()?;
            signal_hook::flag::register(SIGINT, self.interrupted.clone()).running()?;
            eprintln!("Ctrl-C cuts an answer short, {CLEAR} starts again, and Ctrl-D ends.");
        }
        let mut lines = io::stdin().lines();
        loop {
            waiting.store(true, Ordering::Relaxed);
            if interactive {
                write!(io::stderr(), "\n> ").running()?;
            }
            let Some(line) = lines.next() else { return Ok(()) };
            let line = line.context("cannot read the message as UTF-8 text").preparing()?;
            waiting.store(false, Ordering::Relaxed);
            match line.trim_start_matches('\u{feff}').trim() {
                "" => {}
                CLEAR => self.history.clear(),
                message => match self.prompt_for(message) {
                    Err(error) if interactive => eprintln!("{error:#}"),
                    prompt => self.answer(&prompt.preparing()?).running()?,
                },
            }
        }
    }

    /// Appends a user message and returns the prompt, dropping old turns until the answer fits.
    fn prompt_for(&mut self, message: &str) -> Result<Vec<u32>> {
        let ChatModel { template, generator, .. } = &self.loaded;
        let context = generator.capacity().longest_sequence;
        let budget = context - self.most_tokens.min(context / 2);
        let mut kept = [&self.history[..], &[Message::new(ChatRole::User, message)]].concat();
        let prompt = loop {
            let prompt = template.encode_prompt(&Conversation::from(kept.clone()))?;
            if prompt.len() <= budget || kept.len() == 1 {
                break prompt;
            }
            kept.drain(..2);
        };
        ensure!(
            prompt.len() < context,
            "the message takes {} tokens, and the context holds {context}; shorten it, or raise \
             --context",
            prompt.len()
        );
        if kept.len() <= self.history.len() {
            eprintln!("note: The context of {context} tokens is full, so the oldest turns go.");
        }
        self.history = kept;
        Ok(prompt)
    }

    /// Prints the answer as it is written.
    fn answer(&mut self, prompt: &[u32]) -> Result<()> {
        let ChatModel { device, model, generator, template } = &mut self.loaded;
        let request = Request {
            prompt,
            stops: template.stop_tokens(),
            most_tokens: self.most_tokens,
            sampler: &mut self.sampler,
        };
        let mut text = template.tokenizer().plain_stream();
        self.interrupted.store(false, Ordering::Relaxed);
        let answer = generator.answer(device, model, request, |token| {
            show(&text.push(token)?)?;
            Ok(!self.interrupted.load(Ordering::Relaxed))
        })?;
        show(&(text.finish()? + "\n"))?;
        if answer.ending == Ending::Limit {
            let tokens = answer.ids.len();
            let flag = if tokens < self.most_tokens { "--context" } else { "--max-new-tokens" };
            eprintln!("note: The answer was cut after {tokens} tokens; {flag} allows more.");
        }
        self.history.push(template.answer(&answer.ids)?);
        Ok(())
    }
}

fn show(text: &str) -> io::Result<()> {
    let text = inert(text, |character| matches!(character, '\n' | '\t').then_some(true));
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()
}
