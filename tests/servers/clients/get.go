// Fetches the URL in its argument with the key in TOKEN, and prints the reply.
package main

import (
	"io"
	"log"
	"net/http"
	"os"
)

func main() {
	request, err := http.NewRequest("GET", os.Args[1], nil)
	if err != nil {
		log.Fatal(err)
	}
	request.Header.Set("Authorization", "Bearer "+os.Getenv("TOKEN"))
	// A transport of its own heeds no proxy variable.
	client := http.Client{Transport: &http.Transport{ForceAttemptHTTP2: true}}
	reply, err := client.Do(request)
	if err != nil {
		log.Fatal(err)
	}
	io.Copy(os.Stdout, reply.Body)
}
