// Opens a document, types into it, and prints the suggestion after each keystroke.
// Usage: Suggest ADDRESS TEXT KEYSTROKES, with any API key in FORETYPE_API_KEY.

import foretype.v1.CompletionGrpc;
import foretype.v1.CompletionOuterClass.*;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.stub.MetadataUtils;
import io.grpc.stub.StreamObserver;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

public class Suggest {
  public static void main(String[] arguments) throws Exception {
    ManagedChannel channel = ManagedChannelBuilder.forTarget(arguments[0])
        .usePlaintext()
        .keepAliveTime(10, TimeUnit.SECONDS)
        .build();
    Metadata headers = new Metadata();
    String key = System.getenv("FORETYPE_API_KEY");
    if (key != null) {
      headers.put(Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER), "Bearer " + key);
    }
    Responses responses = new Responses();
    StreamObserver<EditRequest> stream = CompletionGrpc.newStub(channel)
        .withInterceptors(MetadataUtils.newAttachHeadersInterceptor(headers))
        .edit(responses);

    // Java's strings count UTF-16, so their lengths are positions as they are.
    String text = arguments[1];
    Open.Builder open = Open.newBuilder()
        .setText(text)
        .setUnit(PositionUnit.POSITION_UNIT_UTF16)
        .setOptions(CompleteRequest.newBuilder().setMaxTokens(12).addStop("\n"));
    stream.onNext(EditRequest.newBuilder().setOpen(open).build());

    long version = 0;
    for (int character : arguments[2].codePoints().toArray()) {
      String typed = Character.toString(character);
      TextEdit.Builder edit = TextEdit.newBuilder().setPosition(text.length()).setText(typed);
      text += typed;
      Change.Builder change = Change.newBuilder()
          .setVersion(++version)
          .addEdits(edit)
          .setLength(text.length())
          .setCursor(text.length());
      stream.onNext(EditRequest.newBuilder().setChange(change).build());

      // An editor would not wait here: its next change would supersede this one.
      StringBuilder suggestion = new StringBuilder();
      EditResponse response;
      do {
        response = responses.received.take();
        suggestion.append(response.getSuggestion().getText());
      } while (!response.hasError() && !response.getSuggestion().hasUsage());

      if (response.hasError()) {
        System.err.println(response.getError().getReason() + ": " + response.getError().getMessage());
      } else {
        System.out.println(typed + "\t" + suggestion);
        ReportRequest.Builder shown = ReportRequest.newBuilder()
            .setRequestId(response.getSuggestion().getRequestId())
            .setOutcome(Outcome.OUTCOME_SHOWN);
        stream.onNext(EditRequest.newBuilder().setReport(shown).build());
      }
    }
    stream.onCompleted();
    channel.shutdown().awaitTermination(5, TimeUnit.SECONDS);
  }

  static class Responses implements StreamObserver<EditResponse> {
    final BlockingQueue<EditResponse> received = new LinkedBlockingQueue<>();

    @Override
    public void onNext(EditResponse response) {
      received.add(response);
    }

    // After ABORTED or UNAVAILABLE, an editor would open the document again in a new call.
    @Override
    public void onError(Throwable error) {
      Status status = Status.fromThrowable(error);
      System.err.println(status.getCode() + ": " + status.getDescription());
      System.exit(1);
    }

    @Override
    public void onCompleted() {}
  }
}
